"""`/health`, `/ready` and `/metrics`."""

from typing import Literal

import prometheus_client
from msgspec import Struct
from starlette.responses import Response

from workshed.api.auth import require_role
from workshed.api.requests import ApiRequest
from workshed.api.routing import ServerRoute
from workshed.telemetry import metrics
from workshed.wire.errors import ApiError


class HealthStatus(Struct):
    status: Literal["ok"]


async def get_health(_: ApiRequest) -> HealthStatus:
    """Check that the server process is running."""
    return HealthStatus("ok")


async def get_readiness(request: ApiRequest) -> HealthStatus:
    """Check that this replica can serve requests.

    The status is 503 while it is stopping or cannot write to the database.
    """
    if request.services.run_manager.is_draining:
        raise ApiError("The server is stopping.", status=503)
    await request.services.replicas.check_ready()
    return HealthStatus("ok")


async def get_metrics(request: ApiRequest) -> Response:
    """Get this replica's Prometheus metrics.

    The key must have the role `operator` or `metrics`.
    """
    require_role(request, "operator", "metrics")
    metrics.running_responses.set(len(request.services.run_manager.tasks))
    metrics.running_sandboxes.set(len(request.services.containers.list_running()))
    return Response(prometheus_client.generate_latest(), media_type="text/plain; version=0.0.4")


OPEN_ROUTES = [
    ServerRoute("GET", "/health", get_health, HealthStatus),
    ServerRoute("GET", "/ready", get_readiness, HealthStatus),
]
ROUTES = [ServerRoute("GET", "/metrics", get_metrics, "text/plain")]
