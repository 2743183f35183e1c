"""The certificate authority that containers trust."""

import asyncio
import datetime
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from workshed.egress.names import parse_address

MAX_CACHED_CONTEXTS = 512
LIFETIME = datetime.timedelta(days=3650)
CLOCK_SKEW = datetime.timedelta(days=1)


class CertificateAuthority:
    """Issues a certificate for each intercepted host. Its keys exist only in memory: no sandbox outlives the server."""

    def __init__(self) -> None:
        self._name = x509.Name.from_rfc4514_string(f"CN=Workshed proxy {os.urandom(4).hex()}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._host_key = ec.generate_private_key(ec.SECP256R1())
        self._contexts: dict[str, ssl.SSLContext] = {}
        self.pem = self._sign(self._name, self._key, x509.BasicConstraints(True, 0), _build_key_usage(is_ca=True))

    async def get_server_context(self, host: str) -> ssl.SSLContext:
        """Return a TLS server context with a certificate for `host`, from an LRU cache."""
        context = self._contexts.pop(host, None) or await asyncio.to_thread(self._create_server_context, host)
        self._contexts[host] = context
        if len(self._contexts) > MAX_CACHED_CONTEXTS:
            del self._contexts[next(iter(self._contexts))]
        return context

    def _create_server_context(self, host: str) -> ssl.SSLContext:
        address = parse_address(host)
        certificate = self._sign(
            x509.Name.from_rfc4514_string("O=Workshed"),
            self._host_key,
            x509.BasicConstraints(False, None),
            _build_key_usage(is_ca=False),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName([x509.IPAddress(address) if address else x509.DNSName(host)]),
        )
        key = self._host_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with _serve_from_pipe(certificate) as certificate_path, _serve_from_pipe(key) as key_path:
            context.load_cert_chain(certificate_path, key_path)
        context.set_alpn_protocols(["http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        return context

    def _sign(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        """Return a PEM certificate. Strict verifiers (Python 3.13+) require key usage and both key identifiers."""
        now = datetime.datetime.now(datetime.UTC)
        validity = now - CLOCK_SKEW, now + LIFETIME
        builder = x509.CertificateBuilder(self._name, subject, key.public_key(), x509.random_serial_number(), *validity)
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


@contextmanager
def _serve_from_pipe(content: bytes) -> Iterator[str]:
    """Yield a path from which to read `content` once. OpenSSL requires a path, and a key must not reach the disk."""
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb"):
        with open(write_fd, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{read_fd}"


def _build_key_usage(is_ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
