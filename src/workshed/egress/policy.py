"""One container's network policy: its allowed domains, and the secrets that are inserted into its requests."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from workshed.egress.names import DomainSet, format_authority
from workshed.egress.redaction import MIN_DISTINCTIVE_LENGTH, Redactor, SecretEncodings
from workshed.egress.routes import BlockedError

# Per request. Without a limit, substitution could expand a short header a thousandfold.
MAX_SECRET_USES = 16


@dataclass(frozen=True)
class Secret:
    """A value that the proxy substitutes for `placeholder` in requests to `domain`."""

    name: str
    domain: str
    placeholder: str
    value: str = field(repr=False)


class HostSecrets:
    """The secrets of one host. `secrets` are inserted and redacted; `other_secrets` are only redacted."""

    def __init__(self, secrets: Sequence[Secret], other_secrets: Sequence[Secret] = ()) -> None:
        self.has_own_secrets = bool(secrets)
        self._redacted_values = {secret.value for secret in (*secrets, *other_secrets)}
        self._secrets_by_reference = {
            reference.encode(): secret
            for secret in secrets
            for reference in (secret.placeholder, f"${secret.name}", f"${{{secret.name}}}")
        }
        placeholders = "|".join(re.escape(secret.placeholder) for secret in secrets)
        self._reference_pattern = re.compile(rf"{placeholders}|\$\w+|\$\{{\w+\}}".encode())

    def insert_secrets(self, name: bytes, value: bytes, used_names: list[str]) -> bytes:
        """Return the header's `value` with secrets substituted, and append their names to `used_names`."""

        def substitute(match: re.Match[bytes]) -> bytes:
            if (secret := self._secrets_by_reference.get(match[0])) is None:
                return match[0]
            if len(used_names) == MAX_SECRET_USES:
                raise BlockedError(f"a request to {secret.domain} can use secrets {MAX_SECRET_USES} times at most")
            used_names.append(secret.name)
            return secret.value.encode()

        if value[:6].lower() == b"basic " and name.lower() == b"authorization":
            with suppress(ValueError):
                credentials = base64.b64decode(value[6:].strip(), validate=True)
                if (substituted := self._reference_pattern.sub(substitute, credentials)) != credentials:
                    return value[:6] + base64.b64encode(substituted)
        return self._reference_pattern.sub(substitute, value)

    def create_redactor(self) -> Redactor:
        return Redactor(self._encodings)

    @cached_property
    def _encodings(self) -> SecretEncodings:
        return SecretEncodings(self._redacted_values)


class Policy:
    """Decides which targets a container may reach, and which secrets apply to each host."""

    def __init__(self, domains: Sequence[str], secrets: Sequence[Secret] = ()) -> None:
        self._domains = DomainSet(domains)
        # A service often has several hosts: its download host may serve a secret that was sent to its API.
        long_secrets = [secret for secret in secrets if len(secret.value) >= MIN_DISTINCTIVE_LENGTH]
        self._default_secrets = HostSecrets([], long_secrets) if long_secrets else None
        self._secrets_by_host = {
            domain: HostSecrets([secret for secret in secrets if secret.domain == domain], long_secrets)
            for domain in {secret.domain for secret in secrets}
        }

    def get_host_secrets(self, host: str) -> HostSecrets | None:
        """Return None if nothing needs to be inserted or redacted for `host`."""
        return self._secrets_by_host.get(host, self._default_secrets)

    def check_target(self, host: str, port: int = 443) -> None:
        """Raise `BlockedError` unless `host` is an allowed domain and `port` is 80 or 443."""
        if host not in self._domains:
            raise BlockedError(f"{host} is not an allowed domain")
        if port not in (80, 443):
            raise BlockedError(f"{format_authority(host, port)} is not on port 80 or 443")
