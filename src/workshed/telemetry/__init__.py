"""Observability. No metric, span or log line ever contains a prompt, a command, its output or a secret.

- `metrics` defines the Prometheus series.
- `spans` times operations, for the metrics and for OpenTelemetry.
- `logs` writes JSON lines, as configured by `settings`.
"""
