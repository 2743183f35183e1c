"""Mock hosts on loopback, over TLS and plain HTTP, and the settings that pin names to them."""

import datetime
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class CertificateAuthority:
    """A private CA, whose certificate is at `pem_path`."""

    def __init__(self, directory):
        self.directory = directory
        self.pem_path = directory / "private-ca.pem"
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=Test private CA")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.pem_path.write_bytes(self._sign(self._name, self._key, x509.BasicConstraints(True, None), usage))

    def issue_certificate(self, *names):
        """Return the path of a file with a new key and its certificate for `names`."""
        key = ec.generate_private_key(ec.SECP256R1())
        alternative_names = x509.SubjectAlternativeName([x509.DNSName(name) for name in names])
        path = self.directory / f"{x509.random_serial_number()}.pem"
        encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        certificate = self._sign(x509.Name.from_rfc4514_string("CN=Mock host"), key, alternative_names)
        path.write_bytes(key.private_bytes(*encoding) + certificate)
        return path

    def create_server_context(self, *names):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue_certificate(*names))
        return context

    def _sign(self, subject, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self._name, subject, key.public_key(), serial, now - day, now + day)
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class MockHost(ThreadingHTTPServer):
    """Serves TLS for `names` if it has an authority, else plain HTTP.

    `pages` maps a path, or a prefix that ends in `*`, to bytes or to a function that is given the `MockRequest`.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, *names, authority=None):
        super().__init__(("127.0.0.1", 0), MockRequest)
        self.names = names
        self.pages = {}
        self.requests = []
        self._tls = authority and authority.create_server_context(*names)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, client_address):
        with self._tls.wrap_socket(request, server_side=True) if self._tls else request as connection:
            super().finish_request(connection, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore errors: clients disconnect, and some are expected to reject the certificate."""


class MockRequest(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_chunks(self):
        """Yield the body as it arrives."""
        if self.headers["transfer-encoding"] == "chunked":
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        elif size := int(self.headers["content-length"] or 0):
            yield self.rfile.read(size)

    def read_body(self):
        return b"".join(self.read_chunks())

    def reply(self, body=b"", status=200, **headers):
        """`body` is bytes, or an iterable whose parts are sent as chunks."""
        is_sized = isinstance(body, bytes)
        framing = {"content_length": len(body)} if is_sized else {"transfer_encoding": "chunked"}
        self.send_response(status)
        for name, value in (framing | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if is_sized:
            self.wfile.write(body)
            return
        for part in body:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def do_GET(self):
        self.server.requests.append(self)
        path, pages = self.path.partition("?")[0], self.server.pages
        prefix_matches = (page for key, page in pages.items() if key.endswith("*") and path.startswith(key[:-1]))
        page = pages.get(path, next(prefix_matches, None))
        if callable(page):
            page(self)
        else:
            self.read_body()
            self.reply(page or b"", 404 if page is None else 200)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


def build_egress_config(authority, *hosts, **settings):
    """Return an `[egress]` section that trusts `authority` and pins the names of `hosts`."""
    lines = [
        f"{name} = {json.dumps(value)}" for name, value in {"ca_file": str(authority.pem_path), **settings}.items()
    ]
    pins = [f'"{name}" = "127.0.0.1:{host.server_port}"' for host in hosts for name in host.names]
    return "\n".join(["[egress]", *lines, "[egress.hosts]", *pins, ""])


def build_allowlist(*domains, **secrets):
    """Return a `network_policy`. Each secret is NAME=(domain, value)."""
    domain_secrets = [{"name": name, "domain": domain, "value": value} for name, (domain, value) in secrets.items()]
    return {
        "type": "allowlist",
        "allowed_domains": list(domains),
        **({"domain_secrets": domain_secrets} if domain_secrets else {}),
    }
