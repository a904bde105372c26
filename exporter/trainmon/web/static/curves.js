// Charts of runs' points, and the controls that they share.
import { get } from "./api.js";
import { h, redraw, select } from "./dom.js";
import { whole, worded } from "./format.js";
import { shortNames } from "./names.js";
import { Plot, asDate, asText, color, themed } from "./plot.js";
import { route, setParams } from "./route.js";
import { t } from "./words.js";

const DOTTED_UP_TO = 40; // points
const SMOOTHED_FROM = 20;
const LABELLED_FINDINGS = 6;
const OUTLIERS = 0.05; // of the points, on either side

const AXES = [["step", "Step"], ["time", "Time"], ["elapsed", "Minutes since start"]];

/** Either edge of the range may be open. */
function look(params = route().params) {
  const [from, to, smooth] = ["from", "to", "smooth"].map((key) => parseFloat(params.get(key))).map((each) => (Number.isFinite(each) ? each : null));
  return {
    axis: AXES.find(([axis]) => axis === params.get("axis"))?.[0] ?? "step",
    from, to,
    smooth: smooth >= 0 && smooth <= 1 ? smooth ?? 0 : 0,
    log: params.has("log"),
    clip: params.has("clip"),
  };
}

const isBackwards = ({ from, to }) => from != null && to != null && from >= to;

function zoomTo(range) {
  const digits = look().axis === "step" && range?.[1] - range?.[0] > 2 ? 0 : 3;
  setParams({ from: range && +range[0].toFixed(digits), to: range && +range[1].toFixed(digits) });
}

/** An evaluation goes beside its training curve, even if it counts epochs where that counts steps. */
export function linesOf(run, tags) {
  const labels = shortNames(tags);
  return tags.map((tag, tint) => ({ run, tag, key: tag, label: labels.get(tag), tint, beside: tag === run.roles.loss ? null : run.roles.loss ?? (tint ? tags[0] : null) }));
}

export function drawControls(parent) {
  redraw(parent, look(), (view) => {
    const input = (key, properties) => h("input", { "data-key": key, ...properties, onchange: ({ target }) => setParams({ [key]: target.type === "checkbox" ? target.checked ? 1 : null : target.value }) });
    const edge = (key) => h("label", {}, t(key), input(key, { type: "number", step: "any", value: view[key] ?? "" }));
    const tick = (key, label) => h("label", {}, input(key, { type: "checkbox", checked: view[key] }), label);
    return [
      h("label", {}, t("Axis"), select(t("Axis"), AXES.map(([axis, title]) => [axis, t(title)]), view.axis, (value) => setParams({ axis: value, from: null, to: null }))),
      h("label", {}, t("Smoothing"), input("smooth", { type: "range", max: 1, step: 0.05, value: view.smooth })),
      tick("log", t("Log scale")),
      tick("clip", t("Clip outliers")),
      view.axis !== "time" && h("span.row", { title: t("Drag over a chart to zoom.") }, edge("from"), edge("to")),
      (view.from ?? view.to) != null && h("button", { onclick: () => zoomTo() }, t("Reset zoom")),
      isBackwards(view) && h("small.warning", {}, t("“to” must be greater than “from”.")),
    ];
  });
}

/** How a run's points are asked for and placed on each axis. */
function scaleOf(axis, run) {
  const start = run.began ?? run.last_progress ?? 0;
  return {
    step: { asked: (x) => x, placed: ({ steps }, index) => steps[index] },
    time: { asked: (x) => x, placed: ({ times }, index) => asDate(times[index]) },
    elapsed: { asked: (x) => start + 60 * x, placed: ({ times }, index) => (times[index] - start) / 60 },
  }[axis];
}

export class Curves extends Plot {
  /** A `fixed` one takes no notice of the controls. */
  constructor(title, { fixed = false, ...options } = {}) {
    super(title, { ...options, onzoom: fixed ? undefined : zoomTo });
  }

  /** Each line is a `run`, a `tag`, a `key`, a `label` and a `tint`. The server thins what is in view, so a zoom brings more detail. */
  async show(lines, findings = []) {
    const view = this.onzoom ? look() : look(new URLSearchParams());
    const state = JSON.stringify([view, themed("text"), lines.map(({ run, tag, label }) => [run.name, tag, label, run.attempt, run.last_progress, run.points_seen]), findings.length]);
    if (state === this.shown) return;
    const { axis } = view;
    const edges = isBackwards(view) ? [null, null] : [view.from, view.to];
    const answers = await Promise.all(lines.map(async ({ run, tag, beside }) => {
      const [from, to] = edges.map((edge) => (edge == null ? null : scaleOf(axis, run).asked(edge)));
      const points = await get("run/points", { name: run.name, tag, beside, from, to, axis: axis === "step" ? axis : "time", smooth: view.smooth });
      return points.timed || axis === "step" ? points : { steps: [], times: [], values: [], unplaced: true };
    }));
    const values = answers.map((points) => points.values.filter(Number.isFinite));
    const log = view.log && values.flat().every((value) => value >= 0) && values.flat().some(Boolean);
    const traces = answers.flatMap((points, index) => tracesOf(points, lines[index], axis, log));
    const places = findings.map((finding) => ({ x: placeOf(finding, answers[0], axis, lines[0]?.run), text: worded(finding).title }));
    const y = view.clip ? withoutOutliers(values, log) : {};
    redraw(this.note, [view.log && !log && values.flat().length > 0 && t("Linear scale: these values are not all above 0."), ...answers.flatMap((points, index) => notesOn(points, lines[index]))].filter(Boolean).join(" "));
    await this.draw(traces, { time: axis === "time", range: edges, log, y, ...marks(places.filter(({ x }) => x != null), this.element.matches(".wide")) });
    this.shown = this.area._dragging ? null : state;
  }
}

/** What a line cannot show. */
function notesOn({ steps, values, placed_by_time: placed, unplaced }, { label }) {
  const invalid = values.findIndex((value) => typeof value === "string");
  return [
    invalid >= 0 && t("{} is {} at step {}.", label, values[invalid], whole(steps[invalid])),
    placed && t("{} counts in another unit, and is placed by its times.", label),
    unplaced && t("The log of {} has no times, so it is drawn only by step.", label),
  ];
}

function withoutOutliers(lines, log) {
  const sorted = lines.map((values) => (log ? values.filter(Boolean).map(Math.log10) : [...values]).sort((a, b) => a - b)).filter((each) => each.length);
  const low = Math.min(...sorted.map((each) => each[Math.floor(OUTLIERS * each.length)]));
  const high = Math.max(...sorted.map((each) => each.at(-1 - Math.floor(OUTLIERS * each.length))));
  const margin = (high - low) / 4;
  return margin > 0 ? { range: [low - margin, high + margin], autorange: false } : {};
}

function tracesOf(points, { run, key, label, tint }, axis, log) {
  const { steps, values, smoothed } = points;
  // A resume takes the step back. No line may join two attempts, and the steps that were done again are faint.
  const [kept, redone] = [[], []];
  let next = Infinity;
  for (let index = steps.length - 1; index >= 0; index--) {
    if (steps[index] > steps[index + 1]) for (const each of [kept, redone]) each.push(null);
    (steps[index] > next && axis === "step" ? redone : kept).push(index);
    next = Math.min(next, steps[index]);
  }
  const name = asText(label);
  const { placed } = scaleOf(axis, run);
  const trace = (order, all, width, more) => ({
    x: order.map((index) => (index === null ? null : placed(points, index))),
    y: order.map((index) => (Number.isFinite(all[index]) && !(log && all[index] <= 0) ? all[index] : null)),
    name, legendgroup: key, mode: steps.length <= DOTTED_UP_TO ? "lines+markers" : "lines", marker: { size: 5 }, line: { color: color(tint), width }, ...more,
  });
  kept.reverse();
  const faint = { opacity: 0.35, showlegend: false };
  const earlier = redone.some((index) => index !== null) ? [trace(redone.reverse(), values, 1, { ...faint, line: { color: themed("faint"), width: 1 } })] : [];
  if (!smoothed || steps.length < SMOOTHED_FROM) return [...earlier, trace(kept, values, 1.6)];
  return [...earlier, trace(kept, values, 1, faint), trace(kept, smoothed, 1.8, { hoverinfo: "skip" })];
}

/** A finding's step is its onset, and its time is when it was raised, which may be later. */
function placeOf(finding, points, axis, run) {
  if (axis === "step" || !run) return finding.step;
  const onset = points?.steps.findLastIndex((step, index) => step <= finding.step && points.times[index] <= finding.time);
  const time = onset >= 0 && onset < points.steps.length - 1 ? points.times[onset] : finding.time;
  return scaleOf(axis, run).placed({ times: [time] }, 0);
}

function marks(places, labelled) {
  const red = themed("critical");
  const label = ({ x, text }, index) => ({ x, text, yref: "paper", y: 1, yshift: -14 * (index % 3), xanchor: "right", yanchor: "top", showarrow: false, font: { color: red }, bgcolor: themed("card") });
  return {
    shapes: places.map(({ x }) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: red, width: 1.2, dash: "dot" } })),
    annotations: labelled ? places.slice(-LABELLED_FINDINGS).map(label) : [],
  };
}
