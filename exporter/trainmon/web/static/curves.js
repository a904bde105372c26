// Charts of runs' points, and the controls that they share.
import { get } from "./api.js";
import { h, redraw, select } from "./dom.js";
import { shortened, whole, worded } from "./format.js";
import { Plot, asDate, asText, color, themed } from "./plot.js";
import { route, setParams } from "./route.js";
import { t } from "./words.js";

const DOTTED_UP_TO = 40; // points
const SMOOTHED_FROM = 20;
const LABELLED_FINDINGS = 6;
const OUTLIERS = 0.05; // of the points, on either side

function look(params = route().params) {
  const [from, to, smooth] = ["from", "to", "smooth"].map((key) => parseFloat(params.get(key)));
  return {
    axis: params.get("axis") === "time" ? "time" : "step",
    range: from < to && Number.isFinite(to - from) ? [from, to] : undefined,
    smooth: smooth >= 0 && smooth <= 1 ? smooth : 0,
    log: params.has("log"),
    clip: params.has("clip"),
  };
}

const zoomTo = (range) => setParams({ from: range && +range[0].toFixed(1), to: range && +range[1].toFixed(1) });

/** An evaluation goes beside its training curve, even if it counts epochs where that counts steps. */
export const linesOf = (run, tags) => tags.map((tag, tint) => ({ run, tag, label: tag, tint, beside: tint ? tags[0] : null }));

export function drawControls(parent, lastStep) {
  redraw(parent, look(), ({ axis, range, smooth, log, clip }) => {
    const input = (key, properties) => h("input", { "data-key": key, ...properties });
    const edge = (key, index) => input(key, { type: "number", value: range ? Math.round(range[index]) : "", onchange: zoomToTyped });
    const tick = (key, checked, label) => h("label", {}, input(key, { type: "checkbox", checked, onchange: (event) => setParams({ [key]: event.target.checked ? 1 : null }) }), label);
    const edges = [edge("from", 0), edge("to", 1)];
    function zoomToTyped() {
      zoomTo([+edges[0].value, edges[1].value === "" ? lastStep() : +edges[1].value]);
    }
    return [
      h("label", {}, t("Axis"), select(t("Axis"), [["step", t("Step")], ["time", t("Time")]], axis, (value) => setParams({ axis: value, from: null, to: null }))),
      h("label", {}, t("Smoothing"), input("smooth", { type: "range", max: 1, step: 0.05, value: smooth, onchange: (event) => setParams({ smooth: event.target.value }) })),
      tick("log", log, t("Log scale")),
      tick("clip", clip, t("Clip outliers")),
      axis === "step" && h("span.row", { title: t("Drag over a chart to zoom.") }, h("label", {}, t("from"), edges[0]), h("label", {}, t("to"), edges[1])),
      range && h("button", { "data-key": "reset", onclick: () => zoomTo() }, t("Reset zoom")),
    ];
  });
}

export class Curves extends Plot {
  /** A `fixed` one takes no notice of the controls. */
  constructor(title, { fixed = false, ...options } = {}) {
    super(title, { ...options, onzoom: fixed ? undefined : zoomTo });
  }

  /** Each line is a `run`, a `tag`, a `label` and a `tint`. The server thins what is in view, so a zoom brings more detail. */
  async show(lines, findings = []) {
    const view = this.onzoom ? look() : look(new URLSearchParams());
    const state = JSON.stringify([view, themed("text"), lines.map(({ run, tag }) => [run.name, tag, run.attempt, run.last_progress, run.points_seen]), findings.length]);
    if (state === this.shown) return;
    const query = { axis: view.axis, smooth: view.smooth, from: view.range?.[0], to: view.range?.[1] };
    const answers = await Promise.all(lines.map(({ run, tag, beside }) => get("run/points", { name: run.name, tag, beside, ...query })));
    const time = view.axis === "time";
    const values = answers.map((points) => points.values.filter(Number.isFinite));
    const log = view.log && values.flat().every((value) => value >= 0) && values.flat().some(Boolean);
    const traces = answers.flatMap((points, index) => tracesOf(points, lines[index], time, log));
    const places = findings.map((finding) => ({ x: placeOf(finding, answers[0], time), text: worded(finding).title }));
    const y = view.clip ? withoutOutliers(values, log) : {};
    this.note.textContent = [view.log && !log && values.flat().length > 0 && t("Linear scale: these values are not all above 0."), ...answers.flatMap((points, index) => notesOn(points, lines[index]))].filter(Boolean).join(" ");
    await this.draw(traces, { time, range: view.range, log, y, ...marks(places.filter(({ x }) => x != null), this.element.matches(".wide")) });
    this.shown = this.area._dragging ? null : state;
  }
}

/** What a line cannot show. */
function notesOn({ steps, values, placed_by_time: placed }, { label }) {
  const invalid = values.findIndex((value) => typeof value === "string");
  return [
    invalid >= 0 && t("{} is {} at step {}.", shortened(label), values[invalid], whole(steps[invalid])),
    placed && t("{} counts in another unit, and is placed by its times.", shortened(label)),
  ];
}

function withoutOutliers(lines, log) {
  const sorted = lines.map((values) => (log ? values.filter(Boolean).map(Math.log10) : [...values]).sort((a, b) => a - b)).filter((each) => each.length);
  const low = Math.min(...sorted.map((each) => each[Math.floor(OUTLIERS * each.length)]));
  const high = Math.max(...sorted.map((each) => each.at(-1 - Math.floor(OUTLIERS * each.length))));
  const margin = (high - low) / 4;
  return margin > 0 ? { range: [low - margin, high + margin], autorange: false } : {};
}

function tracesOf({ steps, times, values, smoothed }, { label, tint }, time, log) {
  // A resume takes the step back. No line may join two attempts, and the steps that were done again are faint.
  const [kept, redone] = [[], []];
  let next = Infinity;
  for (let index = steps.length - 1; index >= 0; index--) {
    if (steps[index] > steps[index + 1]) for (const each of [kept, redone]) each.push(null);
    (steps[index] > next && !time ? redone : kept).push(index);
    next = Math.min(next, steps[index]);
  }
  const name = asText(shortened(label, 40));
  const trace = (order, all, width, more) => ({
    x: order.map((index) => (index === null ? null : time ? asDate(times[index]) : steps[index])),
    y: order.map((index) => (Number.isFinite(all[index]) && !(log && all[index] <= 0) ? all[index] : null)),
    name, legendgroup: label, mode: steps.length <= DOTTED_UP_TO ? "lines+markers" : "lines", marker: { size: 5 }, line: { color: color(tint), width }, ...more,
  });
  kept.reverse();
  const faint = { opacity: 0.35, showlegend: false };
  const earlier = redone.some((index) => index !== null) ? [trace(redone.reverse(), values, 1, { ...faint, line: { color: themed("faint"), width: 1 } })] : [];
  if (!smoothed || steps.length < SMOOTHED_FROM) return [...earlier, trace(kept, values, 1.6)];
  return [...earlier, trace(kept, values, 1, faint), trace(kept, smoothed, 1.8, { hoverinfo: "skip" })];
}

/** A finding's step is its onset, and its time is when it was raised, which may be later. */
function placeOf(finding, points, time) {
  if (!time) return finding.step;
  const onset = points?.steps.findLastIndex((step, index) => step <= finding.step && points.times[index] <= finding.time);
  return asDate(onset >= 0 && onset < points.steps.length - 1 ? points.times[onset] : finding.time);
}

function marks(places, labelled) {
  const red = themed("critical");
  const label = ({ x, text }, index) => ({ x, text, yref: "paper", y: 1, yshift: -14 * (index % 3), xanchor: "right", yanchor: "top", showarrow: false, font: { color: red }, bgcolor: themed("card") });
  return {
    shapes: places.map(({ x }) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: red, width: 1.2, dash: "dot" } })),
    annotations: labelled ? places.slice(-LABELLED_FINDINGS).map(label) : [],
  };
}
