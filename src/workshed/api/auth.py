"""Authentication by bearer key, and the checks of a key's role and request rate."""

from starlette.types import Scope

from workshed.api.requests import ApiConnection
from workshed.services.dependencies import Services
from workshed.store.keys import Credential, Role
from workshed.wire.errors import ApiError


async def authenticate(scope: Scope) -> Credential:
    """Return the credential of the request's bearer key. Raise a 401 if it has no valid key."""
    header = dict(scope["headers"][::-1]).get(b"authorization", b"")
    scheme, _, key = header.decode("latin-1").partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise ApiError("Send an API key, as 'Authorization: Bearer KEY'.", code="invalid_api_key", status=401)
    services: Services = scope["services"]
    if key == services.keys.process_key:
        # The request may be forwarded to another replica, which knows only the default key.
        key = services.default_key
        other_headers = [(name, value) for name, value in scope["headers"] if name != b"authorization"]
        scope["headers"] = [*other_headers, (b"authorization", f"Bearer {key}".encode())]
    if credential := await services.keys.get_credential(key.strip()):
        return credential
    raise ApiError("Incorrect API key provided.", code="invalid_api_key", status=401)


def require_role(request: ApiConnection, *roles: Role) -> None:
    """Raise a 403 unless the request's key has one of `roles`. The server's own key has the role 'operator'."""
    if (role := request.scope["credential"].role) not in roles:
        message = f"This route needs a key with the role {' or '.join(map(repr, roles))}; this key's role is '{role}'."
        raise ApiError(message, code="insufficient_permissions", status=403)


async def check_rate(request: ApiConnection) -> None:
    """Count the request against its project's `requests_per_minute`. Raise a 429 if it exceeds the limit."""
    services, project = request.services, request.project
    per_minute = services.quotas.get_limits(project).requests_per_minute
    if per_minute and not services.rate_limiter.is_forwarded(request.scope["headers"]):
        await services.rate_limiter.count_request(project, per_minute)
