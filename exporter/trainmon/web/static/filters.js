// Which runs are listed. The choice is in the address, and holds for the list and the table alike.
import { h, redraw, select } from "./dom.js";
import { route, setParams } from "./route.js";
import { nameOf, t } from "./words.js";

const STATES = ["running", "paused", "stalled", "finished", "failed", "ended", "trouble", "alerted"];

/** Every word must occur, in any order. */
export function matcher(text) {
  const words = (text ?? "").toLowerCase().split(/\s+/);
  return (candidate) => words.every((word) => candidate.toLowerCase().includes(word));
}

export function matching(runs) {
  const { params } = route();
  const [matches, state, tag] = [matcher(params.get("q")), params.get("state"), params.get("tag")];
  const inState = (run) => !state || state === run.state || (state === "trouble" && run.problem) || (state === "alerted" && run.alerted);
  return runs.filter((run) => matches(`${run.name} ${run.title}`) && inState(run) && (!tag || run.tags.includes(tag)));
}

export const isGrouped = () => route().params.has("group");

export function drawFilters(parent, runs) {
  const { params } = route();
  const [text, state, tag] = ["q", "state", "tag"].map((key) => params.get(key) ?? "");
  const tags = [...new Set([tag, ...runs.flatMap((run) => run.tags)])].filter(Boolean).sort();
  const hasFolders = runs.some((run) => run.name.includes("/"));
  redraw(parent, [text, state, tag, tags, hasFolders, isGrouped()], () => [
    h("input", { type: "search", value: text, placeholder: t("Filter by name"), "aria-label": t("Filter by name"), oninput: (event) => setParams({ q: event.target.value }) }),
    select(t("State"), [["", t("Any state")], ...STATES.map((each) => [each, nameOf(each)])], state, (value) => setParams({ state: value })),
    select(t("Any tag"), [["", t("Any tag")], ...tags.map((each) => [each, each])], tag, (value) => setParams({ tag: value })),
    hasFolders && h("label.faint", {}, h("input", { type: "checkbox", checked: isGrouped(), onchange: (event) => setParams({ group: event.target.checked ? 1 : null }) }), t("Group by folder")),
  ]);
}
