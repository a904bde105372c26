// Several runs on one chart, above their results and the settings in which they differ.
import { get } from "./api.js";
import { Curves, drawControls } from "./curves.js";
import { h, redraw, select } from "./dom.js";
import { labelOf } from "./names.js";
import { route, setParams } from "./route.js";
import { runsTable } from "./table.js";
import { t } from "./words.js";

export const MAX_COMPARED = 100;
const MAX_SETTINGS = 40;
// These go by role, since frameworks give one thing different tags.
const ROLES = [["loss", "Loss"], ["score", "Score"], ["reward", "Reward"], ["eval_loss", "Eval loss"], ["accuracy", "Accuracy"], ["eval_accuracy", "Eval accuracy"], ["learning_rate", "Learning rate"], ["grad_norm", "Gradient norm"]];

const FREE = " ";
const withTint = (tints, name) => (tints.includes(name) ? tints : tints.includes(FREE) ? tints.with(tints.indexOf(FREE), name) : [...tints, name]);

export function compareView() {
  const [notes, controls, choice] = [h("div.faint"), h("div.row"), h("span.push")];
  const [chart, table] = [new Curves(t("Progress"), { wide: true, corner: choice, legend: true, onhide: (off) => setParams({ off }) }), runsTable()];
  let before = [];

  async function update(overview) {
    const { params } = route();
    const wanted = [...new Set(params.getAll("run"))];
    const known = wanted.flatMap((name) => overview.runs.find((run) => run.name === name) ?? []);
    const runs = await Promise.all(known.slice(0, MAX_COMPARED).map(({ name }) => get("run", { name })));
    // A run keeps its colour while others come and go, so the address lists which run has had each.
    const tints = wanted.reduce(withTint, (params.has("tint") ? params.getAll("tint") : before).map((name) => (wanted.includes(name) ? name : FREE)));
    before = tints;
    if (`${tints}` !== `${params.has("tint") ? params.getAll("tint") : wanted}`) setParams({ tint: tints });
    chart.hidden = new Set(params.getAll("off"));

    const shown = params.get("show") ?? (runs.length && runs.every((run) => run.roles.reward) ? "role:reward" : "role:loss");
    const tags = [...new Set([...runs.flatMap((run) => run.scalar_tags), ...(shown.startsWith("tag:") ? [shown.slice(4)] : [])])].sort();
    const options = [...ROLES.map(([role, title]) => [`role:${role}`, t(title)]), ...tags.map((tag) => [`tag:${tag}`, tag])];
    const tagOf = (run) => (shown.startsWith("role:") ? run.roles[shown.slice(5)] : run.scalar_tags.find((tag) => `tag:${tag}` === shown));
    const lacking = runs.filter((run) => !tagOf(run)).map((run) => labelOf(run.name));
    const unknown = wanted.filter((name) => !known.some((run) => run.name === name));
    redraw(notes, [
      wanted.length < 2 && t("Tick two runs to compare them."),
      unknown.length > 0 && t("No run has this name: {}", unknown.join(", ")),
      lacking.length > 0 && t("No such curve in: {}", lacking.join(", ")),
      known.length > MAX_COMPARED && t("Only the first {} runs are drawn.", MAX_COMPARED),
    ], (texts) => texts.map((text) => text && h("p", {}, text)));
    redraw(choice, [options, shown], () => select(t("Metric"), options, shown, (value) => setParams({ show: value })));
    drawControls(controls);
    const line = (run) => ({ run, tag: tagOf(run), key: run.name, label: labelOf(run.name), tint: tints.indexOf(run.name), beside: run.roles.loss === tagOf(run) ? null : run.roles.loss });
    await Promise.all([chart.show(runs.filter(tagOf).map(line)), table.update(known, { settings: MAX_SETTINGS })]);
  }
  return { element: h("div.stack", {}, h("h1", {}, t("Compare")), notes, controls, chart.element, table.element), update };
}
