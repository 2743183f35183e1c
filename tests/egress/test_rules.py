"""Names, addresses and settings, as pure functions."""

import ipaddress
import ssl
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workshed.containers.hooks.network import NetworkHook
from workshed.egress import routes
from workshed.egress.names import DomainSet, is_public, normalize_host, normalize_pattern, parse_authority
from workshed.egress.proxy import dns
from workshed.egress.proxy.sni import parse_server_name
from workshed.egress.routes import BlockedError, RouteResolver
from workshed.egress.settings import EgressSettings
from workshed.limits.quotas import ProjectLimits, ProjectQuotas
from workshed.settings import SettingsError, load_settings

labels = st.sampled_from(["a", "b", "ab", "a-b", "example", "com"])
hosts = st.lists(labels, min_size=1, max_size=4).map(".".join)
patterns = hosts | hosts.map("*.{}".format)


@given(st.lists(patterns, max_size=3), hosts)
def test_domain_set_matches_exact_names_and_wildcards(allowed, host):
    expected = any(host.endswith(pattern[1:]) if pattern.startswith("*") else host == pattern for pattern in allowed)
    assert (host in DomainSet(allowed)) == expected


@given(st.lists(patterns, max_size=2), st.lists(patterns, max_size=2), hosts)
def test_intersection_matches_what_both_sets_match(allowlist, requested, host):
    is_in_both = host in DomainSet(allowlist) and host in DomainSet(requested)
    assert (host in DomainSet(DomainSet(allowlist).intersect(requested))) == is_in_both


@given(patterns, patterns, hosts)
def test_contained_pattern_matches_nothing_outside_the_set(allowlist, requested, host):
    for candidate in (host, requested.replace("*", host)):
        if requested in DomainSet([allowlist]) and candidate in DomainSet([requested]):
            assert candidate in DomainSet([allowlist])


def test_only_star_contains_star():
    assert "*" in DomainSet(["*"]) and "*" not in DomainSet(["*.com", "com"])


@given(st.text("aZ09.-_:[]%@/ \nxé。K", max_size=12))
def test_normalize_host_is_idempotent_and_leaves_no_url_syntax(text):
    try:
        name = normalize_host(text)
    except ValueError:
        return
    assert normalize_host(name) == name and not set(name) & set("Z[]%@/ \né。K")


def test_idn_and_ipv6_are_normalized():
    assert normalize_host("Bücher.Example.") == "xn--bcher-kva.example"
    assert parse_authority("[0:0::1]:80", 443) == ("::1", 80)


@pytest.mark.parametrize(
    "text",
    [
        *("https://a.com", "a.com/", "a.com:443", "a.*.com", "*a.com", ".a.com", "", "*.", "*.10.0.0.1", "a.com\n"),
        *("2130706433", "0x7f000001", "0177.0.0.1", "127.1", "127.0.0.01", "fe80::1%lo"),
    ],
)
def test_invalid_pattern_is_rejected(text):
    with pytest.raises(ValueError, match="not a domain"):
        normalize_pattern(text)


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "127.9.9.9", "10.0.0.1", "172.16.0.1", "192.168.1.1", "169.254.169.254", "100.100.100.200"),
        *("192.0.0.192", "168.63.129.16", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1", "fd00:ec2::254"),
        *("fec0::1", "ff02::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1"),
    ],
)
def test_special_addresses_are_not_public(address):
    assert not is_public(ipaddress.ip_address(address))


@given(st.ip_addresses(v=4))
def test_ipv6_wrapping_preserves_is_public(address):
    for prefix in ("::ffff:", "64:ff9b::"):
        assert is_public(ipaddress.ip_address(f"{prefix}{address}")) == is_public(address)


async def test_every_resolved_address_is_checked(monkeypatch):
    addresses_by_host = {
        "good.test": ["8.8.8.8", "2606:4700::1"],
        "mixed.test": ["8.8.8.8", "10.0.0.1"],
        "lan.test": ["10.1.0.1"],
    }

    async def resolve_host(host):
        return addresses_by_host[host]

    monkeypatch.setattr(routes, "resolve_host", resolve_host)
    resolver = RouteResolver(EgressSettings(allowed_ranges=["10.1.0.0/16"], hosts={"Pinned.test": "10.9.9.9"}))
    assert await resolver.resolve("good.test", 443) == routes.Route(addresses_by_host["good.test"], 443)
    assert await resolver.resolve("lan.test", 443) == routes.Route(["10.1.0.1"], 443)
    assert await resolver.resolve("pinned.test", 80) == routes.Route(["10.9.9.9"], 80)
    with pytest.raises(BlockedError, match=r"mixed\.test has a private address"):
        await resolver.resolve("mixed.test", 443)


@given(hosts)
def test_sni_is_parsed_from_real_client_hello(host):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=host).do_handshake()
    assert parse_server_name(outgoing.read()[5:]) == host


@given(st.lists(st.sampled_from([b"\0", b"\1", b"\3abc", b"\xc0", b"\0\1"]), max_size=12).map(b"".join))
def test_dns_reply_repeats_id_and_question(rest):
    packet = b"id\1\0\0\1" + bytes(6) + rest
    if question := dns.parse_question(packet):
        reply = dns.build_reply(question, None)
        assert reply[:2] == b"id" and packet[12:].startswith(reply[12:])


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('allowed_domains = ["https://a.com"]', "not a domain"),
        ('hosts = { "a.test" = "b.test" }', "must pin a name to an address"),
        ('allowed_ranges = ["lan"]', "'lan'"),
        ('ca_file = "absent.pem"', "absent.pem"),
        ('ca_file = "damaged.pem"', "damaged.pem"),
        ('parent_proxy = "socks5://a.test"', "must be a URL"),
        ('parent_proxy = "http://me:dummy-password@a.test"', "WORKSHED_PARENT_PROXY_AUTH"),
    ],
)
def test_invalid_setting_fails_loading(tmp_path, line, expected_message):
    (tmp_path / "damaged.pem").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    (tmp_path / "workshed.toml").write_text(f"[egress]\n{line}")
    with pytest.raises(SettingsError, match=expected_message) as raised:
        load_settings(tmp_path / "workshed.toml")
    assert "dummy-password" not in str(raised.value)


@pytest.mark.parametrize(
    "encode",
    [
        pytest.param(lambda pem: pem.replace("\n", "\r\n").encode("utf-8-sig"), id="BOM and CRLF"),
        pytest.param(lambda pem: f"# Société\n{pem.strip()}".encode(), id="a comment and no last line break"),
        pytest.param(ssl.PEM_cert_to_DER_cert, id="DER"),
    ],
)
async def test_ca_file_is_read_in_any_format(private_ca, tmp_path, encode):
    (tmp_path / "ca.cer").write_bytes(encode(private_ca.pem_path.read_text()))
    context = await RouteResolver(EgressSettings(ca_file=tmp_path / "ca.cer")).get_tls_context()
    assert ssl.PEM_cert_to_DER_cert(private_ca.pem_path.read_text()) in context.get_ca_certs(binary_form=True)


@pytest.mark.parametrize(
    ("allowlist", "project_allowlist", "expected_text"),
    [(["*.a.test"], None, "only x.a.test."), (["*"], ["y.b.test"], "only y.b.test."), ([], None, "No network")],
)
async def test_existing_container_is_restricted_to_narrowed_allowlists(allowlist, project_allowlist, expected_text):
    quotas = ProjectQuotas(ProjectLimits(allowed_domains=project_allowlist), {}, None)
    network = NetworkHook(EgressSettings(allowed_domains=allowlist), None, None, quotas)
    record = SimpleNamespace(id="cntr_1", project="default", network=b'{"domains": ["x.a.test", "*.b.test"]}')
    assert expected_text in (await network.get_context_update(SimpleNamespace(record=record), set(), None)).text
