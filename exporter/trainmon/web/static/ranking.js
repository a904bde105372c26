// All runs that pass the filters, in a table, and what can be done with a selection of them.
import { MAX_COMPARED } from "./compare.js";
import { actions, h, redraw } from "./dom.js";
import { isGrouped, matching } from "./filters.js";
import { compareLink, setParams } from "./route.js";
import { deleteRuns } from "./runs.js";
import { runsTable } from "./table.js";
import { t } from "./words.js";

export function rankingView() {
  let [ticked, ids] = [new Set(), new Map()]; // A tick is an id, since a name may pass to another run.
  const bar = h("div.row.selection");
  const table = runsTable({
    has: (name) => ticked.has(ids.get(name)),
    set(names, on) {
      for (const name of names) ticked[on ? "add" : "delete"](ids.get(name));
      setParams({});
    },
  });

  async function update({ runs }) {
    const found = matching(runs);
    // A run that a filter hides loses its tick, so that nothing is deleted unseen.
    ids = new Map(found.map(({ name, id }) => [name, id]));
    const chosen = found.filter(({ id }) => ticked.has(id));
    const names = chosen.map(({ name }) => name);
    ticked = new Set(chosen.map(({ id }) => id));
    redraw(bar, [chosen.map(({ id, name, state }) => [id, name, state]), found.length, runs.length], () => [
      h("h1", {}, t("Runs")),
      names.length > 0
        ? [h("span", {}, t("{} ticked", names.length)), actions(
          names.length <= MAX_COMPARED && [t("Compare"), () => (location.hash = compareLink(names))],
          [t("Delete"), () => deleteRuns(chosen)],
        ), names.length > MAX_COMPARED && h("span.faint", {}, t("Up to {} runs can be compared.", MAX_COMPARED))]
        : h("span.faint", {}, t(found.length ? "Tick runs to compare or delete them." : runs.length ? "No run matches." : "No runs yet")),
    ]);
    await table.update(found, { grouped: isGrouped() });
  }
  return { element: h("div.stack", {}, bar, table.element), update };
}
