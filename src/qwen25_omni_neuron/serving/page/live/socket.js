// The WebSocket of OpenAI's Realtime protocol.

import { keyProtocols, modelCard } from "../api.js";
import { plainLiveError } from "../wording.js";

const MAX_UNSENT_BYTES = 2 ** 20; // about 16 s of sound
const REFUSED = "The server refused a live conversation. It may be full, or a proxy may not pass WebSockets.";
const DROPPED = "The connection to the server was lost. Press Live to go on.";
const TOO_SLOW = "The call ended, because the server does not answer or the connection is too slow.";

/** Connects until `signal` aborts, and returns a function that sends an event. `onLost` gets any other end's error. */
export function openSocket(signal, onEvent, onLost) {
  const url = new URL("v1/realtime", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url, ["realtime", ...keyProtocols()]);
  let last;
  signal.addEventListener("abort", () => socket.close(1000));
  socket.addEventListener("message", ({ data }) => onEvent((last = JSON.parse(data))), { signal });
  socket.addEventListener("close", async () => onLost(await whyClosed(last)), { signal });
  return (type, fields) => {
    // Only sound has to keep time.
    if (type === "input_audio_buffer.append" && socket.bufferedAmount > MAX_UNSENT_BYTES) onLost(new Error(TOO_SLOW));
    else if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...fields }));
  };
}

async function whyClosed(lastEvent) {
  if (lastEvent) return new Error(lastEvent.type === "error" ? plainLiveError(lastEvent.error) : DROPPED);
  // A browser hides why a handshake failed. A plain request shows a wrong key, or a server that is down.
  return modelCard().then(
    () => new Error(REFUSED),
    (error) => error,
  );
}
