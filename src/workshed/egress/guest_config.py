"""The environment variables and files with which programs in a container find and trust the proxy."""

import re

from workshed.egress.endpoint import PROXY_ADDRESS, TRANSPARENT_ADDRESS

# The standard system paths, for programs that ignore the environment variables.
CERTIFICATE_DIRECTORY = "/etc/ssl/certs"
CA_BUNDLE_PATH = f"{CERTIFICATE_DIRECTORY}/ca-certificates.crt"
JAVA_TRUSTSTORE_PATH = f"{CERTIFICATE_DIRECTORY}/java/cacerts"
RESOLV_CONF_PATH = "/etc/resolv.conf"

_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
_HOST, _PORT = PROXY_ADDRESS
_NO_PROXY_HOSTS = "localhost,127.0.0.1,::1,0.0.0.0,container"

ENVIRONMENT = {
    **dict.fromkeys(_BUNDLE_VARIABLES, CA_BUNDLE_PATH),
    **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), f"http://{_HOST}:{_PORT}"),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), _NO_PROXY_HOSTS),
    "NODE_USE_ENV_PROXY": "1",
    "JAVA_TOOL_OPTIONS": (
        f"-Dhttp.proxyHost={_HOST} -Dhttp.proxyPort={_PORT} -Dhttps.proxyHost={_HOST} -Dhttps.proxyPort={_PORT} "
        f"-Djavax.net.ssl.trustStore={JAVA_TRUSTSTORE_PATH}"
    ),
}
RESOLV_CONF = f"nameserver {TRANSPARENT_ADDRESS}\noptions timeout:2 attempts:2\n".encode()

_RESERVED_VARIABLE = re.compile(r"PATH|HOME|USER|SHELL|LANG|PWD|IFS|ALL_PROXY|BASH_ENV|LD_\w+")


def is_reserved_variable(name: str) -> bool:
    """Return True if a secret called `name` would overwrite a variable that the container needs."""
    return name.upper() in ENVIRONMENT or bool(_RESERVED_VARIABLE.fullmatch(name.upper()))
