"""The messages between the server and the engine process."""

import os
import sys

from msgspec import Struct, json

# Defers loading to the first request. Set for a server that may never need its model, as in `workshed containers`.
LAZY_LOAD_VARIABLE = "WORKSHED_MODEL_ON_FIRST_USE"
_CONFIG_VARIABLE = "WORKSHED_ENGINE"


class EngineConfig(Struct):
    """The engine's arguments. They are passed in the environment, because any user can read a command line."""

    model: str | None
    window_tokens: int
    key: str
    uses_bundled_template: bool = False

    def to_environment(self) -> dict[str, str]:
        return {_CONFIG_VARIABLE: json.encode(self).decode()}

    @classmethod
    def from_environment(cls) -> EngineConfig:
        return json.decode(os.environ[_CONFIG_VARIABLE], type=cls)


class EngineReady(Struct, tag=True):
    name: str
    url: str
    # True if the model's own chat template renders tool calls.
    supports_tool_calls: bool


class EngineFailed(Struct, tag=True):
    reason: str


class ModelLoadError(Exception):
    """The model cannot be downloaded or loaded. The message includes the remediation."""


def print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
