// Calls to the server, and the banner that shows when one fails.

export class Refused extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  let response;
  try {
    response = await fetch(`api/${path}`, { ...options, headers });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Refused("The server does not answer. Is it still running?", 0);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refused(body?.error?.message ?? `The server failed with status ${response.status}.`, response.status);
}

export async function get(path, parameters = {}, signal) {
  return (await call(path + query(parameters), { signal })).json();
}

export async function send(method, path, body) {
  const isJson = body && !(body instanceof FormData);
  const options = isJson ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : { body };
  const response = await call(path, { method, ...options });
  return response.status === 204 ? null : response.json();
}

// Yields the events that arrived together. EventSource cannot send the key.
export async function* stream(path, signal) {
  const reader = (await call(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    yield events.map((event) => JSON.parse(event.slice("data: ".length)));
  }
}

export function report(error) {
  if (error?.name === "AbortError") return;
  const banner = document.getElementById("problem");
  banner.hidden = !error;
  banner.textContent = error?.message ?? "";
}

// Runs `refresh(signal)` now and then again and again, until the view is left. It may return the next delay.
// The function that is returned starts it afresh, and abandons a request that is under way.
export function keepFresh(refresh, leaving, delay = 2000) {
  let round, timer, failed;
  async function run() {
    round?.abort();
    clearTimeout(timer);
    const signal = AbortSignal.any([leaving, (round = new AbortController()).signal]);
    let next = delay;
    try {
      next = (await refresh(signal)) ?? delay;
      if (failed) report(null);
      failed = false;
    } catch (error) {
      failed ||= !signal.aborted;
      report(error);
    }
    if (!signal.aborted && next < Infinity) timer = setTimeout(() => signal.aborted || whenVisible(run), next);
  }
  run();
  return () => void run();
}

function whenVisible(action) {
  if (document.hidden) document.addEventListener("visibilitychange", action, { once: true });
  else action();
}
