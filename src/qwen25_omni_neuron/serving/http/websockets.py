"""The WebSocket handshake, event format and close, shared by the single server and the Ray ingress."""

import json
import secrets
from contextlib import suppress
from typing import Any

from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from qwen25_omni_neuron.serving.http.errors import describe

SUBPROTOCOL = "realtime"
# OpenAI's largest event is 15 MiB. Ray's proxy has this limit too, and no setting for it.
MAX_MESSAGE_BYTES = 16 << 20
# What a send raises once the client has gone, or the server has closed the socket below the app.
CLOSED = (WebSocketDisconnect, RuntimeError, OSError)
_CLOSE_CODES = {
    408: status.WS_1000_NORMAL_CLOSURE,
    429: status.WS_1013_TRY_AGAIN_LATER,
    500: status.WS_1011_INTERNAL_ERROR,
    503: status.WS_1013_TRY_AGAIN_LATER,
}


def new_id(kind: str) -> str:
    """Makes an id such as item_3f9a..."""
    return f"{kind}_{secrets.token_hex(12)}"


def event_text(kind: str, /, **fields: Any) -> str:
    """Returns the message for an event of this type, with an id of its own."""
    return json.dumps({"type": kind, "event_id": new_id("event"), **fields})


async def accept(websocket: WebSocket) -> None:
    """Completes the handshake. It echoes only the `realtime` subprotocol, as another may hold the API key."""
    offered = SUBPROTOCOL in websocket.scope.get("subprotocols", ())
    await websocket.accept(SUBPROTOCOL if offered else None)


async def close_with_error(websocket: WebSocket, error: Exception) -> None:
    """Sends a last `error` event and closes. A browser could not read the reason of a refused handshake."""
    http_status, body = describe(error)
    with suppress(*CLOSED):
        if websocket.application_state is WebSocketState.CONNECTING:
            await accept(websocket)
        await websocket.send_text(event_text("error", **body))
        await websocket.close(_CLOSE_CODES.get(http_status, status.WS_1008_POLICY_VIOLATION))
