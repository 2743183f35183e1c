"""Times operations: always for the metrics, and as OpenTelemetry spans if an endpoint is set."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from workshed.telemetry import logs, metrics

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

_tracer: Tracer | None = None
_get_histogram = cache(metrics.operation_seconds.labels)


class Span:
    """A context manager that times one operation. `attributes` may be extended until the block ends."""

    def __init__(self, name: str, **attributes: Any) -> None:
        self.name = name
        self.attributes = attributes
        self.started_at = time.time()

    @property
    def elapsed_seconds(self) -> float:
        return time.time() - self.started_at

    def __enter__(self) -> Span:
        if _tracer:
            # An exception's text may quote a prompt.
            self._scope = _tracer.start_as_current_span(
                self.name, record_exception=False, set_status_on_exception=False
            )
            self._span = self._scope.__enter__()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _get_histogram(self.name).observe(self.elapsed_seconds)
        if _tracer:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes(self.attributes | {"workshed.request_id": logs.request_id.get() or ""})
            if error_type or "error.type" in self.attributes:
                self._span.set_status(StatusCode.ERROR, error_type.__name__ if error_type else None)
            self._scope.__exit__(None, None, None)


@contextmanager
def export_spans() -> Iterator[None]:
    """Export spans during the block, if an endpoint is set. That raises `ImportError` without the `otel` extra."""
    global _tracer
    if not any(map(os.environ.get, ENDPOINT_VARIABLES)) or os.environ.get("OTEL_SDK_DISABLED") == "true":
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(
        resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "workshed")})
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("workshed")
    try:
        yield
    finally:
        provider.shutdown()
