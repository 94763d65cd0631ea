// The server's routes. The URLs are relative, so the page works under a proxy's prefix.
// An error has the server's `status` and `code`, and `down` if the server is away or not ready.

let key = "";
export let maxBodyBytes = Infinity; // until the model's card has been read

export function useKey(given) {
  key = given;
}

/** The key as WebSocket subprotocols, since a socket has no headers and a URL ends up in logs. */
export function keyProtocols() {
  const base64url = btoa(keyBytes()).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return key ? [`base64url-api-key.${base64url}`] : [];
}

export async function modelCard() {
  const [card] = (await (await call("v1/models")).json()).data;
  maxBodyBytes = card.max_body_mib * 2 ** 20;
  return card;
}

/** Yields the chunks of a streamed completion, and throws unless the stream reaches its end. */
export async function* complete(request, signal) {
  const body = JSON.stringify(request);
  if (new Blob([body]).size > maxBodyBytes) throw failure("The request is too large.", { code: "body_too_large" });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw failure("The connection broke before the reply ended.", { down: true });
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      signal.throwIfAborted();
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
}

async function call(url, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${keyBytes()}`;
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw failure("The server cannot be reached. Check that it is running, then try again.", { down: true });
  });
  if (response.ok) return response;
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.message) throw refusal(error, status);
  throw failure(`The server answered with status ${status}. Try again shortly.`, { status, down: status >= 502 });
}

/** A header holds bytes, and the server compares them as UTF-8. */
function keyBytes() {
  return String.fromCharCode(...new TextEncoder().encode(key));
}

function refusal({ message, code }, status) {
  return failure(message, { status, code, down: /^(server_|engine_failed)/.test(code) });
}

function failure(message, facts) {
  return Object.assign(new Error(message), facts);
}
