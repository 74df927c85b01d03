// The address holds all that is shown, so that any link can be shared.

export function here() {
  const [page, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  return { page, query: new URLSearchParams(query) };
}

function encode(fields) {
  const pairs = Object.entries(fields).flatMap(([key, values]) => [values].flat().map((value) => [key, value]));
  return new URLSearchParams(pairs.filter(([, value]) => value != null && value !== ""));
}

export const link = (page, fields = {}) => `#/${page}?${encode({ run: here().query.get("run"), ...fields })}`;

export function changed(fields) {
  const { page, query } = here();
  return link(page, { ...Object.fromEntries([...query.keys()].map((key) => [key, query.getAll(key)])), ...fields });
}

export async function ask(route, fields = {}) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`dashboard/api/${route}?${encode({ run: here().query.get("run"), ...fields })}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
  }).catch(() => {
    throw new Error("The server does not answer. If the run has ended, `agl dashboard RUN` shows it again.");
  });
  const body = await response.json().catch(() => ({ detail: `The server failed with status ${response.status}.` }));
  if (!response.ok) throw Object.assign(new Error(body.detail), { status: response.status, field: body.field });
  return body;
}
