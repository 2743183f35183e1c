// The HTTP API client, and the storage of its key.

const API_KEY_STORAGE_KEY = "workshed.key";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => localStorage.getItem(API_KEY_STORAGE_KEY) !== null;

/** Validates `key` with a request, and stores it only if the server accepts it. */
export async function signIn(key) {
  if (!/^[ -~]+$/.test(key)) throw new ApiError("Incorrect API key provided.", 401);
  await sendRequest("files?limit=1", key, {});
  localStorage.setItem(API_KEY_STORAGE_KEY, key);
}

export function signOut() {
  localStorage.removeItem(API_KEY_STORAGE_KEY);
  location.reload();
}

/** A template tag that percent-encodes each value, so that it stays within one path segment. */
export function buildPath(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

export const get = async (url, signal) => (await request(url, { signal })).json();
export const post = async (url, body = {}) => (await request(url, { method: "POST", body })).json();
export const remove = (url) => request(url, { method: "DELETE" });

export function buildForm(entries) {
  const data = new FormData();
  for (const entry of entries) data.append(...entry);
  return data;
}

export async function request(url, options = {}) {
  try {
    return await sendRequest(url, localStorage.getItem(API_KEY_STORAGE_KEY), options);
  } catch (error) {
    if (error.status === 401) signOut();
    throw error;
  }
}

/** Yields the server-sent events of `url`. `EventSource` cannot send an Authorization header. */
export async function* streamEvents(url, options) {
  const reader = (await request(url, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  try {
    for (let chunk; !(chunk = await reader.read()).done;) {
      const lines = chunk.value.split("\n");
      lines[0] = partialLine + lines[0];
      partialLine = lines.pop();
      for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  } finally {
    await reader.cancel();
  }
}

async function sendRequest(url, key, { method, body, signal }) {
  const headers = { authorization: `Bearer ${key}` };
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${url}`, { method, headers, body, signal, cache: "no-store" }).catch((error) => {
    throw signal?.aborted ? error : new ApiError("The server cannot be reached.", 503);
  });
  if (response.ok) return response;
  // A reverse proxy may return an error page that is not JSON.
  const errorBody = await response.json().catch(() => null);
  throw new ApiError(errorBody?.error?.message ?? `The server answered ${response.status}.`, response.status);
}
