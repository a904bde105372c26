// All that is shown is in the address, so it can be shared: #/, #/run/NAME?view=…, #/compare?run=…&run=…

export function route() {
  const [path, query] = location.hash.slice(1).split("?");
  const [, page = "", ...name] = path.split("/");
  return { page, name: new URLSearchParams(`n=${name.join("/").replace(/[+&]/g, encodeURIComponent)}`).get("n"), params: new URLSearchParams(query) };
}

export const runLink = (name, view) => `#/run/${encodeURIComponent(name)}${view ? `?view=${view}` : ""}`;
export const compareLink = (names) => `#/compare?${new URLSearchParams(names.map((name) => ["run", name]))}`;

/** Changes how the present view looks, without a step in the browser's history. */
export function setParams(changes) {
  const { params } = route();
  for (const [key, value] of Object.entries(changes)) {
    params.delete(key);
    for (const each of [value].flat()) if (each != null && each !== "") params.append(key, each);
  }
  history.replaceState(null, "", `${location.hash.split("?")[0] || "#/"}${`${params}` && `?${params}`}`);
  dispatchEvent(new Event("hashchange"));
}
