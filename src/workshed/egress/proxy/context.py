"""The state that all gateways share. It is imported and created when the first container needs a network."""

import ssl
import warnings
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

from workshed.egress import guest_config
from workshed.egress.names import DomainSet
from workshed.egress.proxy.certificates import CertificateAuthority
from workshed.egress.routes import RouteResolver
from workshed.egress.settings import EgressSettings


class ProxyContext:
    """The settings, routes and CA of the proxy. The constructor does blocking I/O."""

    def __init__(self, settings: EgressSettings, routes: RouteResolver) -> None:
        self.settings = settings
        self.routes = routes
        self.tunnel_domains = DomainSet(settings.tunnel_domains)
        self.authority = CertificateAuthority()
        bundle = self.authority.pem
        # A container sees other CAs only in a tunnel, and a short bundle speeds up every client.
        if settings.tunnel_domains:
            system_path = ssl.get_default_verify_paths().cafile
            bundle += settings.read_ca_file().encode() + (Path(system_path).read_bytes() if system_path else b"")
        # The files that are placed in each sandbox, by path.
        self.guest_files = {
            guest_config.CA_BUNDLE_PATH: bundle,
            guest_config.JAVA_TRUSTSTORE_PATH: _build_java_truststore(bundle),
            guest_config.RESOLV_CONF_PATH: guest_config.RESOLV_CONF,
        }


def _build_java_truststore(bundle: bytes) -> bytes:
    # Some old CA certificates have serial numbers that trigger a deprecation warning.
    with warnings.catch_warnings(action="ignore"):
        certificates = x509.load_pem_x509_certificates(bundle)
    entries = [pkcs12.PKCS12Certificate(certificate, b"%d" % index) for index, certificate in enumerate(certificates)]
    return pkcs12.serialize_java_truststore(entries, NoEncryption())
