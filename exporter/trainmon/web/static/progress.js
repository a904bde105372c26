// A run's figures and curves, and its summary once it is over.
import { Curves, drawControls, linesOf } from "./curves.js";
import { figures, h, isNew, redraw } from "./dom.js";
import { noticeCard, numbered } from "./events.js";
import { matcher } from "./filters.js";
import { duration, number, steps, whole, worded } from "./format.js";
import { release } from "./plot.js";
import { route, setParams } from "./route.js";
import { levelOf } from "./runs.js";
import { timeOf } from "./time.js";
import { language, nameOf, t } from "./words.js";

const KEY_CHARTS = [
  ["Reward", "reward"],
  ["Loss", "loss", "eval_loss"],
  ["Accuracy", "accuracy", "eval_accuracy"],
  ["Learning rate", "learning_rate"],
  ["Gradient norm", "grad_norm"],
];
const QUIET_SECONDS = 15;
const inOrder = new Intl.Collator("en", { numeric: true }).compare; // layer2 before layer10
const AT_ONCE = 6; // of the other tags, or of those that compete for a role

export function progressView() {
  const [trouble, summary, numbers, controls, more] = [h("div.stack"), h("section.card"), h("section.card"), h("div.row"), h("div.row")];
  const [keyGrid, otherGrid] = [chartGrid({ leading: true }), chartGrid({ leading: false })];
  const finder = h("input.push", { type: "search", placeholder: t("Find a metric"), "aria-label": t("Find a metric"), value: route().params.get("find") ?? "", oninput: () => setParams({ find: finder.value, most: null }) });
  const heading = h("div.row", {}, h("h2", {}, t("Other metrics")), finder);
  const [source, spent] = [h("p.faint"), h("section.card")];

  async function update({ time }, run) {
    const { params } = route();
    redraw(trouble, run.findings.filter((each) => each.unresolved && each.severity === "critical"), (urgent) => urgent.map((each) => noticeCard(each, { folded: true })));
    redraw(summary, [run.summary, run.health], () => run.summary && summaryOf(run));
    redraw(numbers, figuresOf(run, time), figures);
    redraw(source, run.loss_note, (note) => note?.[language].replaceAll("`", ""));
    redraw(spent, [run.account, run.waits], () => timeOf(run));
    controls.hidden = !run.scalar_tags.length;
    drawControls(controls);
    const key = keyCharts(run);
    const others = run.scalar_tags.filter((tag) => !key.some(({ tags }) => tags.includes(tag))).sort(inOrder);
    const found = others.filter(matcher(params.get("find")));
    const most = +params.get("most") || AT_ONCE;
    heading.hidden = !others.length;
    redraw(more, [found.length, most, others.length], () => [
      found.length > most && h("button", { "data-key": "more", onclick: () => setParams({ most: most + 2 * AT_ONCE }) }, t("Show more ({} left)", found.length - most)),
      others.length > 0 && !found.length && h("p.faint", {}, t("No metric matches.")),
    ]);
    await keyGrid.show(run, key);
    await otherGrid.show(run, found.slice(0, most).map((tag) => ({ title: tag, tags: [tag] })));
  }
  return { element: h("div.stack", {}, trouble, summary, numbers, source, controls, keyGrid.element, spent, heading, otherGrid.element, more), update };
}

function chartGrid({ leading }) {
  const element = h("div.charts");
  let charts = [];
  function show(run, wanted) {
    if (isNew(element, wanted)) {
      release(element);
      charts = wanted.map(({ title }, index) => new Curves(title, { wide: leading && index === 0 }));
      element.replaceChildren(...charts.map((chart) => chart.element));
    }
    return Promise.all(charts.map((chart, index) => chart.show(linesOf(run, wanted[index].tags), run.findings)));
  }
  return { element, show };
}

function keyCharts(run) {
  const tagsOf = (role) => run.roles[role] ?? run.ambiguous[role]?.slice(0, AT_ONCE) ?? [];
  const charts = KEY_CHARTS.map(([title, ...roles]) => ({ title: t(title), tags: roles.flatMap(tagsOf) })).filter(({ tags }) => tags.length);
  const { score } = run.roles;
  if (score && !charts.some(({ tags }) => tags.includes(score))) charts.splice(1, 0, { title: score, tags: [score] });
  return charts;
}

function figuresOf({ step, metrics, roles, summary, last_progress: last }, now) {
  return [
    [t("Step"), steps(step, metrics.planned_steps) ?? "–"],
    [t("Epoch"), number(metrics.epoch)],
    [t("Time left"), duration(metrics.eta_seconds)],
    [t("Reward"), number(metrics.reward)],
    [t("Loss"), number(metrics.loss), typeof metrics.loss === "string" ? "critical" : ""],
    [t("Eval loss"), number(metrics.eval_loss)],
    [roles.score, hasOwnScore(roles) ? number(metrics.score) : null],
    ["MFU", number(metrics.mfu)],
    [t("Steps/s"), number(metrics.steps_per_second)],
    [t("Samples/s"), number(metrics.samples_per_second)],
    [t("Tokens/s"), number(metrics.tokens_per_second)],
    [t("Last progress"), !summary && last && now - last > QUIET_SECONDS ? t("{} ago", duration(now - last)) : null],
  ];
}

const hasOwnScore = (roles) => roles.score && ![roles.eval_loss, roles.reward].includes(roles.score);

function summaryOf({ summary, roles, health, stopped_by }) {
  const best = (point) => point && [number(point.value), h("small.faint", {}, ` ${t("step {}", whole(point.step))}`)];
  const { stalled, training } = summary.seconds;
  const { advice } = worded(summary);
  return [
    h("h2", {}, t("Summary")),
    figures([
      [t("Outcome"), nameOf(summary.outcome), levelOf({ state: summary.outcome, health })],
      [t("Duration"), duration(summary.duration)],
      [t("Best {}", roles.score), roles.score && ![roles.eval_loss, roles.eval_accuracy].includes(roles.score) ? best(summary.best_score) : null],
      [t("Best eval loss"), best(summary.best_eval_loss)],
      [t("Best eval accuracy"), best(summary.best_eval_accuracy)],
      [t("Lost to stalls"), duration(stalled ?? (training ? 0 : null))],
      [t("GPU energy"), summary.joules && (summary.joules < 3.6e6 ? `${number(summary.joules / 3600)} Wh` : `${number(summary.joules / 3.6e6)} kWh`)],
    ]),
    summary.outcome === "ended" && h("p.faint", {}, t(stopped_by ? "It was stopped by a signal, such as Ctrl-C." : "It is over, but left no word of how.")),
    advice.length > 0 && [h("p", {}, h("b", {}, t("What to try"))), numbered(advice)],
  ];
}
