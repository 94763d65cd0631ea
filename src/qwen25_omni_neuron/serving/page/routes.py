"""The page's routes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import Response

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.responses import json_response
from qwen25_omni_neuron.serving.page.markdown import parse_markdown

FOLDER = Path(__file__).parent
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
MAX_MARKDOWN_BYTES = 2**16  # about 16,000 tokens. The page shows a longer reply as it was written.
# One thread, since the parser keeps state, and so that pages never hold up the threads that requests use.
_PARSING = ThreadPoolExecutor(1, "markdown")


def add_page(app: FastAPI) -> None:
    """Adds the routes. Each file has its own, so no request ever names a path."""

    def add(url: str, file: Path) -> None:
        content = file.read_bytes()

        async def page(_: Request) -> Response:
            return Response(content, media_type=TYPES[file.suffix], headers=HEADERS)

        app.add_route(url, page, include_in_schema=False)

    for file in FOLDER.rglob("*"):
        if file.suffix in TYPES:
            add("/" if file.name == "index.html" else f"/page/{file.relative_to(FOLDER)}", file)
    app.add_route("/page/markdown", _markdown, methods=["POST"], include_in_schema=False)


async def _markdown(http: Request) -> Response:
    body = b""
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_MARKDOWN_BYTES:
            message = f"The text is over {MAX_MARKDOWN_BYTES:,} bytes. Show it as it was written."
            raise HttpError(413, "body_too_large", message)
    parsed = _PARSING.submit(parse_markdown, body.decode(errors="replace"))
    return json_response({"blocks": await asyncio.wrap_future(parsed)})
