// A run's figures and curves, and its summary once it is over.
import { Curves, drawControls } from "./curves.js";
import { figures, h, redraw, select, withCode } from "./dom.js";
import { duration, number, steps, whole, worded } from "./format.js";
import { release } from "./plot.js";
import { route, setParams } from "./route.js";
import { nameOf, t } from "./words.js";

const KEY_CHARTS = [
  ["Loss", "loss", "eval_loss"],
  ["Accuracy", "accuracy", "eval_accuracy"],
  ["Learning rate", "learning_rate"],
  ["Gradient norm", "grad_norm"],
];
const WITHOUT_ROLES = 6; // tags that are shown when none is known to be the loss

export function progressView() {
  const [summary, numbers, controls, grid] = [h("section.card"), h("section.card"), h("div.row"), h("div.charts")];
  let charts = [];
  let latest;

  async function update(_, run) {
    latest = run;
    redraw(summary, run.summary, () => run.summary && summaryOf(run));
    redraw(numbers, [run.metrics, run.step], () => figuresOf(run));
    const added = route().params.getAll("tag");
    const wanted = chartsOf(run, added);
    const others = run.scalar_tags.filter((tag) => !wanted.some(({ tags }) => tags.includes(tag)));
    const adder = () => others.length > 0 && select(t("Add a chart…"), [["", t("Add a chart…")], ...others.map((tag) => [tag, tag])], "", (tag) => setParams({ tag: [...added, tag] }));
    drawControls(controls, () => latest.step, { data: [others, added], build: adder });
    redraw(grid, wanted, () => {
      release(grid);
      const remover = (tag) => h("button.push", { onclick: () => setParams({ tag: route().params.getAll("tag").filter((each) => each !== tag) }) }, t("Remove"));
      charts = wanted.map(({ title, removable }, index) => new Curves(title, { wide: index === 0, corner: removable && remover(title) }));
      return charts.map((chart) => chart.element);
    });
    await Promise.all(charts.map((chart, index) => chart.show(wanted[index].tags.map((tag) => ({ run, tag, label: tag })), run.findings)));
  }
  return { element: h("div.stack", {}, summary, numbers, controls, grid), update };
}

function chartsOf(run, added) {
  const key = KEY_CHARTS.map(([title, ...roles]) => {
    const tags = roles.flatMap((role) => run.roles[role] ?? run.ambiguous[role]?.slice(0, WITHOUT_ROLES) ?? []);
    return { title: t(title), tags };
  }).filter(({ tags }) => tags.length);
  const plain = key.length ? [] : run.scalar_tags.slice(0, WITHOUT_ROLES).map((tag) => ({ title: tag, tags: [tag] }));
  return [...key, ...plain, ...added.map((tag) => ({ title: tag, tags: [tag], removable: true }))];
}

function figuresOf({ step, metrics }) {
  return figures([
    [t("Step"), steps(step, metrics.planned_steps) ?? "–"],
    [t("Epoch"), number(metrics.epoch)],
    [t("Time left"), duration(metrics.eta_seconds)],
    [t("Loss"), number(metrics.loss), typeof metrics.loss === "string" ? "critical" : ""],
    [t("Eval loss"), number(metrics.eval_loss)],
    [t("Steps/s"), number(metrics.steps_per_second)],
    [t("Samples/s"), number(metrics.samples_per_second)],
    [t("Tokens/s"), number(metrics.tokens_per_second)],
  ]);
}

function summaryOf({ summary, cause }) {
  const best = (point) => point && [number(point.value), h("small.faint", {}, ` ${t("step {}", whole(point.step))}`)];
  const { stalled, ...spent } = summary.seconds;
  const phases = Object.entries(spent).filter(([, seconds]) => seconds >= 0.5).map(([phase, seconds]) => `${nameOf(phase)} ${duration(seconds)}`);
  const { advice } = worded(summary);
  return [
    h("h2", {}, t("Summary")),
    figures([
      [t("Outcome"), [nameOf(summary.outcome), cause && cause !== "none" && h("small", {}, ` ${cause}`)], summary.outcome],
      [t("Duration"), duration(summary.duration)],
      [t("Best eval loss"), best(summary.best_eval_loss)],
      [t("Best eval accuracy"), best(summary.best_eval_accuracy)],
      [t("Lost to stalls"), duration(stalled ?? (phases.length ? 0 : null))],
      [t("GPU energy"), summary.joules && (summary.joules < 3.6e6 ? `${number(summary.joules / 3600)} Wh` : `${number(summary.joules / 3.6e6)} kWh`)],
    ]),
    summary.outcome === "ended" && h("p.faint", {}, t("It is over, but left no word of how.")),
    phases.length > 0 && h("p.faint", {}, phases.join(" · ")),
    advice.length > 0 && [h("p", {}, h("b", {}, t("What to try"))), h("ol", {}, advice.map((each) => h("li", {}, withCode(each))))],
  ];
}
