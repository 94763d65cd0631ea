// The server's routes. The URLs are relative, so the page works under a proxy's prefix.

let key = "";

export function useKey(given) {
  key = given;
}

export async function modelCard() {
  return (await (await call("v1/models")).json()).data[0];
}

/** Yields the chunks of a streamed completion, and throws unless the stream reaches its end. */
export async function* complete(request, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the reply ended. Send your message again.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      signal.throwIfAborted();
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function call(url, options) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares them as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, then try again.");
  });
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${status}. Try again shortly.`;
  throw Object.assign(new Error(message), { status });
}
