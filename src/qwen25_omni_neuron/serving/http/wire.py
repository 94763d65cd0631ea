"""JSON as it is sent. Escaped to ASCII, since an error may quote text that is not valid Unicode."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi.responses import Response


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def server_event(body: Any) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()
