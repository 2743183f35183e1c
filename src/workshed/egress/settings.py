"""The `[egress]` section."""

import base64
import ipaddress
import re
import ssl
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

from workshed.egress.names import DomainSet, normalize_host, parse_address, parse_authority


class EgressSettings(Struct, forbid_unknown_fields=True):
    """`[egress]`: what containers, MCP calls and file downloads may connect to."""

    allowed_domains: list[str] = field(default_factory=lambda: ["*"])
    """The upper limit on the domains that a request may allow: names, `*.example.com` for subdomains, or `*` for
    all."""
    hosts: dict[str, str] = field(default_factory=dict)
    """Pins host names to addresses, which are trusted even if private. Without a port, the client's is kept."""
    allowed_ranges: list[str] = field(default_factory=list)
    """Private address ranges that may be dialled, such as `10.1.0.0/16`."""
    ca_file: Path | None = None
    """CA certificates, in PEM or DER, that are trusted in addition to the system's."""
    tunnel_domains: list[str] = field(default_factory=list)
    """Domains whose TLS is passed through unread, for pinned or client certificates. `Host` is not checked there."""
    parent_proxy: str | None = None
    """An HTTP proxy for outbound traffic. `WORKSHED_PARENT_PROXY_AUTH` holds its `user:password`."""
    direct_domains: list[str] = field(default_factory=list)
    """Domains that bypass `parent_proxy`, as pinned hosts do."""
    transparent: bool = True
    """Also serve programs that ignore the proxy variables, where the system permits it."""
    max_connections: Annotated[int, Meta(ge=1)] = 128
    """The maximum number of open connections per container. Further ones wait."""
    max_records: Annotated[int, Meta(ge=1)] = 10_000
    """How many of the newest egress records are kept per container."""
    idle_seconds: Annotated[float, Meta(gt=0)] = 600
    """A container's connection is closed after this long without traffic."""

    def __post_init__(self) -> None:
        DomainSet([*self.allowed_domains, *self.tunnel_domains, *self.direct_domains])
        self.hosts = {normalize_host(name): target for name, target in self.hosts.items()}
        for name, target in self.hosts.items():
            if parse_address(name) or not parse_address(parse_authority(target, 0)[0]):
                raise ValueError(f"'{name}' = '{target}' must pin a name to an address such as 10.0.0.5 or [::1]:8443")
        for text in self.allowed_ranges:
            ipaddress.ip_network(text)
        self.read_ca_file()
        if self.parent_proxy:
            parent = urlsplit(self.parent_proxy)
            if parent.scheme != "http" or not parent.hostname or parent.port == 0:
                raise ValueError("parent_proxy must be a URL such as http://proxy.example.com:3128")
            if parent.username:
                raise ValueError("put the parent proxy's user:password in WORKSHED_PARENT_PROXY_AUTH, not in its URL")

    def read_ca_file(self) -> str:
        """Return the certificates of `ca_file` as PEM, without comments or a byte order mark. Does blocking I/O."""
        if self.ca_file is None:
            return ""
        try:
            content = self.ca_file.read_bytes()
            blocks = [base64.b64decode(block) for block in re.findall(rb"-BEGIN CERTIFICATE-+([^-]+)", content)]
            pem = "".join(map(ssl.DER_cert_to_PEM_cert, blocks or [content]))
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        except (OSError, ValueError) as error:
            raise ValueError(f"ca_file {self.ca_file} cannot be read as PEM or DER certificates: {error}") from None
        return pem
