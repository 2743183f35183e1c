"""The web console: a static client of the HTTP API. Its files contain no data, so they are served without a key.

`static/` holds ES modules and style sheets, with no build step:

- `main.js` routes to the pages: `home`, `thread`, `containers`, `skills` and `sign-in`.
- `api.js` is the HTTP client, and `run.js` applies a response's events.
- `turn.js` selects a view for each item: `messages`, `commands`, `compaction`, or `calls` for any other tool.
"""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

STATIC_DIRECTORY = Path(__file__).with_name("static")
INDEX_FILE = "index.html"

# The page holds an API key and displays model output. Trusted Types without a policy disable every HTML injection sink.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "content-security-policy": "; ".join(CONTENT_SECURITY_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    # Revalidate on each load, so that an upgrade never mixes old and new modules.
    "cache-control": "no-cache",
}

_static_files = StaticFiles(directory=STATIC_DIRECTORY)


def _build_route(name: str) -> Route:
    async def serve_file(request: Request) -> Response:
        response = await _static_files.get_response(name, request.scope)
        response.headers.update(HEADERS)
        return response

    return Route("/" if name == INDEX_FILE else f"/console/{name}", serve_file)


ROUTES = [_build_route(file.name) for file in sorted(STATIC_DIRECTORY.iterdir())]
