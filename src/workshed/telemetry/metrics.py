"""The series of `/metrics`. No label contains a project or a client's value, so their number is bounded."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2, 10, 30, 120, 600, 3600)

requests = Counter("workshed_http_requests", "HTTP requests that were answered.", ["route", "status"])
responses = Counter("workshed_responses", "Responses that ended.", ["status"])
_tokens = Counter("workshed_tokens", "Tokens that backends counted. Cached ones are also input.", ["kind"])
operation_seconds = Histogram(
    "workshed_operation_seconds",
    "Responses, model calls, commands and compactions.",
    ["operation"],
    buckets=DURATION_BUCKETS,
)
running_responses = Gauge("workshed_responses_running", "Responses that are queued or in progress.")
running_sandboxes = Gauge("workshed_containers_awake", "Containers that have a sandbox.")

_input_tokens, _cached_tokens, _output_tokens = map(_tokens.labels, ("input", "cached", "output"))


def record_tokens(input_count: int, cached_count: int, output_count: int) -> None:
    _input_tokens.inc(max(input_count, 0))
    _cached_tokens.inc(max(cached_count, 0))
    _output_tokens.inc(max(output_count, 0))
