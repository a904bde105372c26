// All runs that pass the filters, in a table, and what can be done with a selection of them.
import { MAX_COMPARED } from "./compare.js";
import { actions, h, redraw } from "./dom.js";
import { isGrouped, matching } from "./filters.js";
import { compareLink, setParams } from "./route.js";
import { deleteRuns } from "./runs.js";
import { runsTable } from "./table.js";
import { t } from "./words.js";

const ticked = new Map(); // Each name has the id of the run that was ticked, since a name may pass to another.
let ids = new Map();

export function rankingView() {
  const bar = h("div.row.selection");
  const table = runsTable({
    has: (name) => ticked.has(name),
    set(names, on) {
      for (const name of names) on ? ticked.set(name, ids.get(name)) : ticked.delete(name);
      setParams({});
    },
  });

  async function update({ runs }) {
    const found = matching(runs);
    // A run that a filter hides loses its tick, so that nothing is deleted unseen.
    ids = new Map(found.map(({ name, id }) => [name, id]));
    const chosen = found.filter(({ name, id }) => ticked.get(name) === id);
    const names = chosen.map(({ name }) => name);
    ticked.clear();
    for (const { name, id } of chosen) ticked.set(name, id);
    redraw(bar, [[...ticked], found.length], () => [
      h("h1", {}, t("Runs")),
      names.length > 0
        ? [h("span", {}, t("{} ticked", names.length)), actions(
          names.length <= MAX_COMPARED && [t("Compare"), () => (location.hash = compareLink(names))],
          [t("Delete"), () => deleteRuns(chosen)],
        ), names.length > MAX_COMPARED && h("span.faint", {}, t("Up to {} runs can be compared.", MAX_COMPARED))]
        : h("span.faint", {}, t(found.length ? "Tick runs to compare or delete them." : "No run matches.")),
    ]);
    await table.update(found, { grouped: isGrouped() });
  }
  return { element: h("div.stack", {}, bar, table.element), update };
}
