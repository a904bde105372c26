// Several runs on one chart, and the settings in which they differ.
import { get } from "./api.js";
import { Curves, drawControls } from "./curves.js";
import { h, redraw, select, table } from "./dom.js";
import { number, shortened, steps } from "./format.js";
import { route, setParams } from "./route.js";
import { linkTo, stateBadge } from "./runs.js";
import { t } from "./words.js";

// By role, since frameworks give one thing different tags.
const ROLES = [["loss", "Loss"], ["eval_loss", "Eval loss"], ["accuracy", "Accuracy"], ["eval_accuracy", "Eval accuracy"], ["learning_rate", "Learning rate"], ["grad_norm", "Gradient norm"]];

export function compareView() {
  const [hint, controls, results, settings] = [h("p.faint", {}, t("Tick two runs to compare them.")), h("div.row"), h("section.card"), h("section.card")];
  const choice = h("span.push");
  const chart = new Curves(t("Progress"), { wide: true, corner: choice, legend: true });
  let runs = [];

  async function update(overview) {
    const { params } = route();
    const names = params.getAll("run").filter((name) => overview.runs.some((run) => run.name === name));
    runs = await Promise.all(names.map((name) => get("run", { name })));
    hint.hidden = runs.length > 1;
    const shown = params.get("show") ?? "role:loss";
    const tags = [...new Set(runs.flatMap((run) => run.scalar_tags))].sort();
    const options = [...ROLES.map(([role, title]) => [`role:${role}`, t(title)]), ...tags.map((tag) => [`tag:${tag}`, tag])];
    redraw(choice, [options, shown], () => select(t("Tag"), options, shown, (value) => setParams({ show: value })));
    drawControls(controls, () => Math.max(...runs.map((run) => run.step)));
    redraw(results, runs.map((run) => [run.name, run.state, run.health, run.metrics]), () => runs.length > 0 && resultsOf(runs));
    redraw(settings, runs.map((run) => [run.name, run.config]), () => runs.length > 1 && differencesOf(runs));
    const tagOf = (run) => (shown.startsWith("role:") ? run.roles[shown.slice(5)] : shown.slice(4));
    await chart.show(runs.map((run, tint) => ({ run, tag: tagOf(run), label: run.name, tint })).filter(({ tag }) => tag));
  }
  return { element: h("div.stack", {}, h("h1", {}, t("Compare")), hint, controls, chart.element, results, settings), update };
}

function resultsOf(runs) {
  const row = ({ name, state, health, step, metrics }) => [
    linkTo(name, "compared"), stateBadge({ state, health }), steps(step, metrics.planned_steps),
    number(metrics.loss), number(metrics.best_eval_loss),
  ];
  return table(["Run", "State", "Step", "Loss", "Best eval loss"].map((title) => t(title)), runs.map(row));
}

function differencesOf(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))].sort();
  const rows = keys.map((key) => [key, ...runs.map(({ config }) => (Object.hasOwn(config, key) ? `${config[key]}` : "–"))]);
  const differing = rows.filter(([, ...values]) => new Set(values).size > 1);
  const same = h("p.faint", {}, t("Their known settings are the same."));
  return [h("h2", {}, t("Settings that differ")), differing.length ? table(["", ...runs.map((run) => shortened(run.name))], differing) : same];
}
