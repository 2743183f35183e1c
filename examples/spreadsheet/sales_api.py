"""A small HTTPS API on loopback that serves sample sales data. It requires a bearer token."""

import datetime
import json
import secrets
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

HOST = "sales.internal.test"
# Revenue by month, from April to September. One name looks like a formula, and must stay text in the workbook.
REVENUE = {
    "Kettle": (4200, 4100, 3900, 3300, 3000, 2800),
    "Toaster": (2500, 2600, 2700, 2900, 3100, 3300),
    "Blender": (3000, 3200, 3100, 2900, 2700, 2750),
    "Grinder": (1500, 1400, 1600, 1300, 1700, 1800),
    "=2+1 Mug Set": (900, 950, 1000, 700, 650, 600),
}
SALES = [
    {"product": product, "month": f"2025-{month:02}", "quarter": f"2025-Q{(month + 2) // 3}", "revenue": revenue}
    for product, months in REVENUE.items()
    for month, revenue in enumerate(months, start=4)
]


class SalesApi(ThreadingHTTPServer):
    """Serves in a background thread, with a new token and a new certificate in `directory`."""

    def __init__(self, directory: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.token = secrets.token_urlsafe()
        self.certificate_path, key_path = directory / "certificate.pem", directory / "key.pem"
        _create_certificate(self.certificate_path, key_path)
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls_context.load_cert_chain(self.certificate_path, key_path)
        self.socket = tls_context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.headers["Authorization"] != f"Bearer {self.server.token}":
            self._send_json(401, {"error": "Send the token, as 'Authorization: Bearer TOKEN'."})
        elif self.path.partition("?")[0] != "/sales":
            self._send_json(404, {"error": "There is only /sales."})
        else:
            self._send_json(200, SALES)

    def _send_json(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def _create_certificate(certificate_path: Path, key_path: Path) -> None:
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={HOST}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    certificate_path.write_bytes(certificate.public_bytes(pem))
    key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
