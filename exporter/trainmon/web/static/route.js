// All that is shown is in the address, so it can be shared: #/, #/runs?q=…, #/run/NAME?view=…, #/compare?run=…&run=…

const FILTERS = ["q", "state", "tag", "group"];

export function route() {
  const [path, query] = location.hash.slice(1).split("?");
  const [, page = "", ...name] = path.split("/");
  return { page, name: new URLSearchParams(`n=${name.join("/").replace(/[+&]/g, encodeURIComponent)}`).get("n"), params: new URLSearchParams(query) };
}

export const runLink = (name, view) => `#/run/${encodeURIComponent(name)}${view ? `?view=${view}` : ""}`;
export const compareLink = (names) => `#/compare?${new URLSearchParams(names.map((name) => ["run", name]))}`;

function replaceParams(params) {
  history.replaceState(null, "", `${location.hash.split("?")[0] || "#/"}${`${params}` && `?${params}`}`);
}

/** A message links to a run by its id too, since a later launch may have taken its name. */
export function followId(runs) {
  const { page, params } = route();
  const run = page === "run" && params.has("id") && runs.find(({ id }) => id === params.get("id"));
  if (run) history.replaceState(null, "", runLink(run.name));
}

/** Change how the present view looks, without a step in the browser's history. */
export function setParams(changes) {
  const { params } = route();
  for (const [key, value] of Object.entries(changes)) {
    params.delete(key);
    for (const each of [value].flat()) if (each != null && each !== "") params.append(key, each);
  }
  replaceParams(params);
  dispatchEvent(new Event("hashchange"));
}

let last = route();
const looks = new Map(); // Each tab of the open run, and the table, has the settings that it was left with.
const lookKey = ({ page, name, params }) => JSON.stringify([page, name, params.get("view")]);

/** A link to another view takes the filters along, and a tab comes back as it was left. */
export function carryParams() {
  const now = route();
  if (lookKey(now) !== lookKey(last)) {
    if (["run", "runs"].includes(last.page)) looks.set(lookKey(last), [...last.params].filter(([key]) => !FILTERS.includes(key)));
    const bare = [...now.params.keys()].every((key) => key === "view");
    const filters = FILTERS.some((key) => now.params.has(key)) ? [] : [...last.params].filter(([key]) => FILTERS.includes(key));
    replaceParams(new URLSearchParams([...((bare && looks.get(lookKey(now))) || now.params), ...filters]));
  }
  last = route();
}
