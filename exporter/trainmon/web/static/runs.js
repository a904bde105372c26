// The left column: every run, with a tick box for comparing. Also the ways in which any view names a run.
import { bar, h, redraw, tickBox } from "./dom.js";
import { drawFilters, isGrouped, matching } from "./filters.js";
import { number, steps } from "./format.js";
import { folderOf, labelOf } from "./names.js";
import { compareLink, route, runLink, setParams } from "./route.js";
import { undoably } from "./undo.js";
import { language, nameOf, t } from "./words.js";

const MAX_SHOWN = 200;
const MAX_NAMED = 20;

/** A run in trouble has the colour of its health, whatever its state. */
export const levelOf = ({ state, health }) => (["warning", "critical"].includes(health) ? health : state);

export function stateBadge(run) {
  const { state, problem } = run;
  const cause = problem && state !== "stalled" && h(`span.${levelOf(run)}`, {}, ` · ${problem[language]}`);
  return [h(`span.state.${levelOf(run)}`, {}, nameOf(state)), cause];
}

export const linkTo = (name, view, options) => h("a.name", { href: runLink(name, view), title: name, "data-key": name }, labelOf(name, options));
export const tagBadges = (tags) => tags.map((tag) => h("span.tag", {}, tag));

/** The unsaved edits of a run's notes are kept in the session under this key. */
export const draftKey = (name) => `draft ${name}`;

export const namesOf = (names, most, gap = ", ") => [...names.slice(0, most).map((name) => labelOf(name)), ...(names.length > most ? [t("{} more", names.length - most)] : [])].join(gap);

/** Return whether the reader has confirmed it. */
export function deleteRuns(runs) {
  const [names, ids] = [runs.map(({ name }) => name), runs.map(({ id }) => id)];
  const live = runs.filter(({ state }) => ["running", "paused"].includes(state)).map(({ name }) => name);
  if (live.length) throw new Error(t("Nothing was deleted: {} is still running. Stop its job first.", namesOf(live, 3)));
  const what = names.length === 1 ? labelOf(names[0]) : t("{} runs", names.length);
  const question = t("Delete {} from trainmon? Pushed points and notes are lost. Log files and checkpoints are not touched.", what);
  if (!confirm(names.length > 1 ? `${question}\n\n${namesOf(names, MAX_NAMED, "\n")}` : question)) return false;
  undoably(t("Deleted: {}", namesOf(names, 3)), ids, ["DELETE", "runs", ids], () => names.forEach((name) => sessionStorage.removeItem(draftKey(name))));
  return true;
}

export function runList(parent) {
  const [filters, list] = [h("div.filters"), h("div.runs")];
  parent.setAttribute("aria-label", t("Runs"));
  parent.append(h("h2", {}, t("Runs")), filters, list);

  return function draw(runs) {
    drawFilters(filters, runs);
    const { page, name, params } = route();
    const [found, grouped] = [matching(runs), isGrouped()];
    const view = { current: page === "run" ? name : null, ticked: page === "compare" ? params.getAll("run") : [], grouped };
    const shown = page === "runs" ? [] : found.slice(0, MAX_SHOWN);
    const rows = (members) => h("ul", {}, members.map((run) => row(run, view)));
    const folder = (path) => {
      const members = shown.filter((run) => folderOf(run.name) === path);
      const count = found.filter((run) => folderOf(run.name) === path).length;
      return path ? h("details", { "data-key": path, open: !folded.has(path), ontoggle }, h("summary", {}, `${path} (${count})`), rows(members)) : rows(members);
    };
    redraw(list, [shown.map((run) => [{ ...run, updated: 0 }, labelOf(run.name, view)]), view, found.length, runs.length], () => [
      grouped ? [...new Set(shown.map((run) => folderOf(run.name)))].map(folder) : rows(shown),
      found.length > MAX_SHOWN && h("p", {}, h("a", { href: "#/runs" }, t("{} more in the table", found.length - MAX_SHOWN))),
      runs.length > 0 && !found.length && h("p.faint", {}, t("No run matches.")),
    ]);
  };
}

const folded = new Set();
const ontoggle = ({ target }) => folded[target.open ? "delete" : "add"](target.dataset.key);

function row(run, { current, ticked, grouped }) {
  const { name } = run;
  function toggle(checked) {
    const others = (current ? [current] : ticked).filter((each) => each !== name);
    const names = checked ? [...others, name] : others;
    if (route().page === "compare") setParams({ run: names });
    else location.hash = compareLink(names);
  }
  return h("li", { "data-key": name },
    tickBox(t("Compare {}", name), name, ticked.includes(name), toggle),
    h("a", { href: runLink(name), "aria-current": name === current && "page" },
      h("b.name", { title: name }, labelOf(name, { grouped })),
      h("small", {}, stateBadge(run), run.step != null && [" · ", h("span.count", {}, run.total_steps ? steps(run.step, run.total_steps) : t("step {}", steps(run.step)))]),
      h("div", {}, run.loss != null && h("small", {}, `${t("Loss")} ${number(run.loss)} `), tagBadges(run.tags)),
      run.total_steps > 0 && bar(run.step / run.total_steps, levelOf(run))));
}
