"""What a WebSocket needs on a single server and at the replicas' front: its handshake, and its ending."""

import json
import secrets
from contextlib import suppress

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


async def accept(websocket: WebSocket) -> None:
    """Completes the handshake. No other subprotocol is ever chosen, since another may hold the key."""
    offered = SUBPROTOCOL in websocket.scope.get("subprotocols", ())
    await websocket.accept(SUBPROTOCOL if offered else None)


async def close_with_error(websocket: WebSocket, error: Exception) -> None:
    """Sends a last `error` event and closes. A browser could not read the reason of a refused handshake."""
    http_status, body = describe(error)
    event = {"type": "error", "event_id": f"event_{secrets.token_hex(12)}", **body}
    with suppress(*CLOSED):
        if websocket.application_state is WebSocketState.CONNECTING:
            await accept(websocket)
        await websocket.send_text(json.dumps(event))
        await websocket.close(_CLOSE_CODES.get(http_status, status.WS_1008_POLICY_VIOLATION))
