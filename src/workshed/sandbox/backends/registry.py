"""The table of sandbox backends."""

import importlib

from workshed.sandbox.base import BackendConfig, IsolationError, SandboxBackend
from workshed.sandbox.settings import SandboxSettingsError

# By the value of `sandbox.backend`: the module that defines `create_backend(config: BackendConfig)`.
BACKEND_MODULES = {
    "bubblewrap": "workshed.sandbox.backends.bubblewrap.backend",
    "kubernetes": "workshed.sandbox.backends.kubernetes.backend",
}
DEFAULT_BACKEND = "bubblewrap"


def create_backend(config: BackendConfig) -> SandboxBackend:
    """Create the backend that `sandbox.backend` names. If unset, a section with a backend's name selects that one."""
    name = config.settings.backend or next(filter(config.sections.get, BACKEND_MODULES), DEFAULT_BACKEND)
    if name not in BACKEND_MODULES:
        raise SandboxSettingsError(f"sandbox.backend is '{name}'; it must be one of: {', '.join(BACKEND_MODULES)}.")
    try:
        backend: SandboxBackend = importlib.import_module(BACKEND_MODULES[name]).create_backend(config)
    except ImportError as error:
        remediation = f"Install the `{name}` extra: pip install '.[{name}]'."
        raise SandboxSettingsError(f"The {name} backend cannot be imported: {error}. {remediation}") from None
    except IsolationError as error:
        raise SandboxSettingsError(error.message) from None
    return backend
