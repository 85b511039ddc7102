// Requests to the server. Every failure becomes an error that a person can act on.

const SILENCE_MS = 60_000; // a live stream sends something every few seconds
const UNREACHABLE = `Cannot reach the server at ${location.host}. Check that unpad serve is running.`;
const LOST = `The connection to the server at ${location.host} was lost before the answer ended.`;
let key = "";

export class KeyError extends Error {}

/** Relative, for a proxy's prefix, and without the credentials that the page's address may hold. */
export const url = (path) => new URL(path, location.origin + location.pathname);

export function useKey(text) {
  key = String.fromCharCode(...new TextEncoder().encode(text)); // a header holds bytes
}

export async function listModels() {
  const response = await request("v1/models");
  return (await response.json()).data;
}

/** Yields the chunks of a streamed completion. */
export async function* stream(path, body, signal) {
  const response = await request(path, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  for await (const line of lines(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error(LOST);
}

async function request(path, options = {}) {
  // Not Authorization, which a proxy in front may use for a password of its own.
  const headers = { ...options.headers, ...(key && { "x-api-key": key }) };
  const response = await fetch(url(path), { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The server refused the API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(
    body?.error?.message ??
      `The server, or a proxy in front of it, answered with status ${response.status}.`,
  );
}

/** Ends when the connection does, for whatever cause. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const timer = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    clearTimeout(timer);
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
