"""A pytest plugin that collects a slow suite only if it is named, and runs the real model only with --real-model."""

from pathlib import Path

import pytest

SLOW_DIRECTORIES = [
    Path(__file__).parents[1] / name
    for name in ("long", "cli", "docs", "clients", "console", "replicas", "reliability")
]


def pytest_addoption(parser):
    parser.addoption("--real-model", action="store_true", help="Also run the embedded model: a download of some GB.")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_model: runs the embedded model, and only with --real-model")


def pytest_ignore_collect(collection_path, config):
    arguments = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    is_named = any(argument.is_relative_to(collection_path.parent) for argument in arguments)
    is_real_model_test = config.getoption("real_model") and collection_path.name == "test_real_model.py"
    return True if collection_path.parent in SLOW_DIRECTORIES and not (is_named or is_real_model_test) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_model") and not item.config.getoption("real_model"):
        pytest.skip("needs --real-model")
