"""Real, unconfigured programs use the proxy from inside a real sandbox."""

import hashlib
import io
import shutil
import subprocess
import zipfile

import pytest

from tests.support.hosts import build_allowlist

UNSET_PROXY_VARIABLES = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY; "
GREETINGS = "hello from api.test\nhello from tunnel.test\nhello from plain.test\n"
URLS = "https://api.test/ https://tunnel.test/ http://plain.test/"

URLLIB = """import ssl, sys, urllib.request
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
for url in sys.argv[1:]: print(urllib.request.urlopen(url, context=strict).read().decode(), end="")"""
REQUESTS = """import sys, requests
for url in sys.argv[1:]: print(requests.get(url).text, end="")"""
NODE = """for (const url of process.argv.slice(1)) process.stdout.write(await (await fetch(url)).text())"""


def require_program(program):
    program_path = shutil.which(program, path="/usr/local/bin:/usr/bin")
    return pytest.mark.skipif(not program_path, reason=f"{program} is not installed where containers can see it")


def repeat_without_proxy_variables(command):
    """Return a script that runs `command` with the proxy variables, and again without them."""
    return f"set -e; {command}; {UNSET_PROXY_VARIABLES}{command}"


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("curl -sS", id="curl", marks=require_program("curl")),
        pytest.param("env -i curl -sS", id="curl with no variables", marks=require_program("curl")),
        pytest.param("wget -qO-", id="wget", marks=require_program("wget")),
        pytest.param(f"python3 -c '{URLLIB}'", id="urllib with strict X.509"),
        pytest.param(f"node --input-type=module -e '{NODE}'", id="node", marks=require_program("node")),
    ],
)
def test_program_reaches_intercepted_tunnelled_and_plain_hosts(sh, command):
    assert sh.read_stdout(repeat_without_proxy_variables(f"{command} {URLS}")) == GREETINGS * 2


def serve_wheel(index_host, file_host):
    """Serve a package index on `index_host` and its wheel on `file_host`."""
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeting.py", "print('installed')")
        archive.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        archive.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("greeting-1.dist-info/RECORD", "")
    name = "greeting-1-py3-none-any.whl"
    link = f'<a href="https://{file_host.names[0]}/{name}#sha256={hashlib.sha256(wheel.getvalue()).hexdigest()}">{name}</a>'
    index_host.pages["/simple/greeting/"] = lambda request: request.reply(link.encode(), content_type="text/html")
    file_host.pages[f"/{name}"] = wheel.getvalue()


@pytest.mark.parametrize(
    "install_command",
    [
        pytest.param("pip install", id="pip"),
        pytest.param("uv pip install --target .", id="uv", marks=require_program("uv")),
    ],
)
def test_python_package_installs_from_index(sh, hosts, install_command):
    serve_wheel(hosts.api, hosts.tunnel)
    assert (
        sh.read_stdout(f"{install_command} -q -i https://api.test/simple greeting && python3 -m greeting")
        == "installed\n"
    )


@require_program("git")
def test_git_clones_with_placeholder_token(sh, hosts, tmp_path):
    (tmp_path / "README").write_text("cloned\n")
    commit_command = "git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm a"
    subprocess.run(commit_command, shell=True, cwd=tmp_path, check=True)

    def serve_repository(request):
        body = request.read_body()
        if request.headers["authorization"] != "Basic Z2l0OmR1bW15LXRva2VuLTQy":  # git:dummy-token-42
            request.reply(status=401, www_authenticate='Basic realm="git"')
            return
        is_advertisement = request.command == "GET"
        command = [
            "git",
            "upload-pack",
            "--stateless-rpc",
            *(["--advertise-refs"] if is_advertisement else []),
            tmp_path,
        ]
        packets = (b"001e# service=git-upload-pack\n0000" if is_advertisement else b"") + subprocess.check_output(
            command, input=body
        )
        request.reply(
            packets, content_type=f"application/x-git-upload-pack-{'advertisement' if is_advertisement else 'result'}"
        )

    hosts.api.pages["/repo/*"] = hosts.tunnel.pages["/repo/*"] = serve_repository
    intercepted, tunnelled = sh(
        "git clone -q https://git:$TOKEN@api.test/repo && cat repo/README repo/.git/config",
        "git clone -q https://git:$TOKEN@tunnel.test/repo other",
        policy=build_allowlist("api.test", "tunnel.test", TOKEN=("api.test", "dummy-token-42")),
    )
    assert intercepted.stdout.startswith("cloned\n") and "dummy-token-42" not in intercepted.stdout
    assert "Authentication failed" in tunnelled.stderr
