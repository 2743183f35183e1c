"""Downloads by the server's own HTTP client."""

import gzip
import socket

import pytest

from tests.support.hosts import MockHost
from workshed.egress import routes
from workshed.egress.client import EgressClient
from workshed.egress.settings import EgressSettings
from workshed.wire.errors import ApiError


@pytest.fixture(scope="module")
def file_host(private_ca):
    with MockHost("files.test", authority=private_ca) as host:
        host.pages = {
            "/a": b"content",
            "/moved": lambda request: request.reply(status=302, location="/a"),
            "/loop": lambda request: request.reply(status=302, location="/loop"),
            "/large": bytes(2000),
            "/bomb": lambda request: request.reply(gzip.compress(bytes(500_000)), content_encoding="gzip"),
        }
        yield host


@pytest.fixture(scope="module")
def settings(private_ca, file_host):
    address = f"127.0.0.1:{file_host.server_port}"
    return EgressSettings(ca_file=private_ca.pem_path, hosts={"files.test": address, "impostor.test": address})


async def fetch_error_message(settings, url):
    with pytest.raises(ApiError) as raised:
        await EgressClient(settings).fetch(url, 1000, "file_url")
    assert (raised.value.status, raised.value.param) == (400, "file_url")
    return raised.value.message


async def test_fetch_follows_redirect(settings):
    assert await EgressClient(settings).fetch("https://FILES.test/moved", 1000, "file_url") == b"content"


@pytest.mark.parametrize(("path", "expected_path"), [("/a?key=x%2Fy%7E", "/a?key=x%2Fy%7E"), ("/a?é b", "/a?%C3%A9+b")])
async def test_url_is_escaped_only_if_needed(settings, file_host, path, expected_path):
    await EgressClient(settings).fetch(f"https://files.test{path}", 1000, "file_url")
    assert file_host.requests[-1].path == expected_path


@pytest.mark.parametrize(
    ("url", "expected_reason"),
    [
        ("https://files.test/loop", "redirects more than"),
        ("https://files.test/large", "larger than"),
        ("https://files.test/bomb", "larger than"),
        ("https://files.test/absent?signature=private", "status 404"),
        ("https://impostor.test/a", "certificate"),
        ("ftp://files.test/a", "only http and https"),
        ("https://files.test:99999/a", "not a valid URL"),
    ],
)
async def test_fetch_error_names_cause(settings, url, expected_reason):
    message = await fetch_error_message(settings, url)
    assert expected_reason in message and "private" not in message


@pytest.mark.parametrize("address_text", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
async def test_private_address_is_blocked_directly_and_after_redirect(settings, file_host, address_text):
    with MockHost() as private_host:
        url = f"http://{address_text}:{private_host.server_port}/"
        file_host.pages["/inward"] = lambda request: request.reply(status=302, location=url)
        await fetch_error_message(settings, url)
        await fetch_error_message(settings, "https://files.test/inward")
        assert not private_host.requests


async def test_allowed_ranges_permit_private_address():
    with MockHost() as private_host:
        private_host.pages["/"] = b"inside"
        client = EgressClient(EgressSettings(allowed_ranges=["127.0.0.0/8"]))
        assert await client.fetch(f"http://127.0.0.1:{private_host.server_port}/", 1000, "file_url") == b"inside"


async def test_fetch_dials_checked_addresses_in_turn_and_keeps_host_name(monkeypatch):
    lookups = []

    def getaddrinfo(host, *_):
        lookups.append(host)
        return [(socket.AF_INET, 0, 0, "", (address, 0)) for address in ("127.0.0.2", "127.0.0.1")]

    with MockHost() as host, socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.2", host.server_port))
        host.pages["/"] = lambda request: request.reply(request.headers["host"].encode())
        monkeypatch.setattr(routes.socket, "getaddrinfo", getaddrinfo)
        client, authority = EgressClient(EgressSettings(allowed_ranges=["127.0.0.0/8"])), f"two.test:{host.server_port}"
        assert await client.fetch(f"http://{authority}/", 1000, "file_url") == authority.encode()
    assert lookups == [b"two.test"]
