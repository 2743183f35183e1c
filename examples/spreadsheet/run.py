"""Starts the sales API and a Workshed server that may reach it, asks the question, and saves the workbook."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
from client import request_workbook
from sales_api import HOST, SalesApi

from workshed.data_directory import DataDirectory, RunningServer
from workshed.settings import get_default_data_dir

CONFIG_TEMPLATE = """
cache_dir = {cache}

[log]
level = "warning"

[egress]
ca_file = "{api.certificate_path.name}"
hosts = {{ "{host}" = "127.0.0.1:{api.server_port}" }}
"""


@contextmanager
def start_server(directory: Path, flags: list[str]) -> Iterator[RunningServer]:
    command = [sys.executable, "-m", "workshed", "serve", "--port", "0", "--data-dir", str(directory), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not (server := DataDirectory(directory).find_running_server()):
                if process.poll() is not None:
                    sys.exit("The server could not start.")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `workshed serve`.")
    parser.add_argument("--upstream", metavar="URL", help="a chat-completions base URL (default: the embedded model)")
    parser.add_argument("--model", metavar="NAME", help="default: the backend's first")
    parser.add_argument("--out", type=Path, default=Path(), help="the output directory (default: .)")
    parser.add_argument(
        "--cache-dir", type=Path, default=get_default_data_dir() / "cache", help="default: your server's"
    )
    options, flags = parser.parse_known_args()
    flags += [f"--{name}={value}" for name in ("upstream", "model") if (value := getattr(options, name))]
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        api = SalesApi(directory)
        cache = json.dumps(str(options.cache_dir.absolute()), ensure_ascii=False)
        (directory / "workshed.toml").write_text(
            CONFIG_TEMPLATE.format(cache=cache, host=HOST, api=api), encoding="utf-8"
        )
        with start_server(directory, flags) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, timeout=1800, max_retries=0)
            try:
                saved_paths = request_workbook(client, options.model or "", HOST, api.token, options.out)
            except openai.APIError as error:
                sys.exit(error.message)
    for path in saved_paths:
        print(f"Saved {path}")
    if not saved_paths:
        sys.exit("The model created no workbook. Try a stronger one, with --upstream and --model.")


if __name__ == "__main__":
    main()
