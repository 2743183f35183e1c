import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted_model import build_error_reply
from tests.support.strict import ResponseFactory

PRIVATE_TEXT = "a private word"


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            collector.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.bodies = []
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        yield collector
        collector.shutdown()


def test_metrics_spans_and_logs_record_run_without_its_content(start_server, model, collector):
    server = start_server(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"})
    create_response = ResponseFactory(server, model)
    response = create_response.run_commands(f"echo {PRIVATE_TEXT}", input=PRIVATE_TEXT)
    model.queue_replies(build_error_reply(400, {"error": {"message": PRIVATE_TEXT}}))
    with pytest.raises(openai.BadRequestError):
        create_response()
    server.request("GET", f"/v1/{PRIVATE_TEXT.replace(' ', '%20')}")
    steps = server.request("GET", f"/v1/responses/{response.id}/steps").json["data"]
    metrics_text = server.request("GET", "/metrics").body.decode()
    server.stop()

    assert [(step["kind"], step["input_tokens"]) for step in steps] == [("model", 10), ("calls", 0), ("model", 10)]
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
    }
    assert samples["workshed_responses_total", "completed"] == samples["workshed_responses_total", "failed"] == 1
    assert samples["workshed_tokens_total", "input"] == 20
    assert samples["workshed_operation_seconds_count", "command"] == 1
    assert samples["workshed_containers_awake",] == 1

    exports = map(ExportTraceServiceRequest.FromString, collector.bodies)
    scopes = [scope for export in exports for resource in export.resource_spans for scope in resource.scope_spans]
    spans = [span for scope in scopes for span in scope.spans]
    assert [span.name for span in spans[:4]] == ["model call", "command", "model call", "response"]
    assert {span.parent_span_id for span in spans[:3]} == {spans[3].span_id}

    lines = [json.loads(line) for line in server.log_path.read_text().splitlines() if line.startswith("{")]
    [line] = [line for line in lines if line["request_id"] == response._request_id]
    assert (line["route"], line["status"], line["project"]) == ("POST /v1/responses", 200, "default")
    assert PRIVATE_TEXT.encode() not in b"".join(
        (metrics_text.encode(), server.log_path.read_bytes(), *collector.bodies)
    )
