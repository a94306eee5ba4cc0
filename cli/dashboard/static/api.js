// Requests to the dashboard's server.

/** Move a token out of the address bar. Storage belongs to this origin, so other tabs of it share the token. */
export function takeToken() {
  const found = location.hash.match(/^#token=([\w-]+)$/);
  if (!found) return;
  localStorage.setItem("token", found[1]);
  history.replaceState(null, "", "#/tree");
}

export const get = (route, params = {}) => request(`${route}?${queryOf(params)}`, {});
export const post = (route, body) => request(route, { method: "POST", body: JSON.stringify(body) });

/** For a panel: its failure must not take the list beside it away. */
export const getOrError = (route, params) =>
  get(route, params).catch((error) => ({ failure: error.message }));

export const queryOf = (params) => new URLSearchParams(Object.entries(params).filter(([, value]) => value));

/** A link could not carry the token. */
export async function download(route, params, name) {
  const url = URL.createObjectURL(await (await respond(`${route}?${queryOf(params)}`, {})).blob());
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

const request = async (path, options) => (await respond(path, options)).json();

async function respond(path, options) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  let response;
  try {
    response = await fetch(`/api/${path}`, { ...options, headers, signal: AbortSignal.timeout(60_000) });
  } catch {
    throw new Error(
      "The dashboard's server does not answer. Run `bulkheads dashboard` again if it has ended.",
    );
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const text = body.error ?? `The server failed with status ${response.status}. See its terminal.`;
  throw Object.assign(new Error(text), { status: response.status });
}
