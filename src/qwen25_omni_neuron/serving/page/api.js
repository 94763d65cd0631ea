// The server's routes. The URLs are relative, so the page works under a proxy's prefix.
// An error has the server's `status` and `code`, and `down` if the server is away or not ready.

const MARKDOWN_MS = 10_000;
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
  const response = await post("v1/chat/completions", request, signal);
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

/** Whether a chat request leaves room for a reply. It is taken to, unless it is known not to. */
export async function fits(request, signal) {
  try {
    return (await (await post("tokenize", request, signal)).json()).fits;
  } catch (error) {
    return !isTooMuch(error);
  }
}

export function isTooMuch({ code }) {
  return code === "context_length_exceeded" || code === "body_too_large";
}

/** Returns the blocks of a text. Each node is a string, or a tag, its properties and its children. */
export async function parseMarkdown(body) {
  const options = { method: "POST", body, signal: AbortSignal.timeout(MARKDOWN_MS) };
  return (await (await call("page/markdown", options)).json()).blocks;
}

/** Whether the server answers within `ms`. Its own 503 counts, but a proxy's 502 or 504 does not. */
export async function isAnswering(ms) {
  const response = await fetch("health", { cache: "no-store", signal: AbortSignal.timeout(ms) }).catch(() => null);
  return Boolean(response) && ![502, 504].includes(response.status);
}

async function post(url, request, signal) {
  const body = JSON.stringify(request);
  if (new Blob([body]).size > maxBodyBytes) throw failure("The request is too large.", { code: "body_too_large" });
  return call(url, { method: "POST", body, signal, headers: { "Content-Type": "application/json" } });
}

async function call(url, options) {
  const headers = { ...options?.headers };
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
