// Charts of runs' points, and the controls that they share.
import { get } from "./api.js";
import { h, redraw, select } from "./dom.js";
import { Plot, asDate, asText, color, themed } from "./plot.js";
import { route, setParams } from "./route.js";
import { nameOf, t } from "./words.js";

const DOTTED_UP_TO = 40; // points
const SMOOTHED_FROM = 20;
const LABELLED_FINDINGS = 6;

function look() {
  const { params } = route();
  const [from, to, smooth] = ["from", "to", "smooth"].map((key) => parseFloat(params.get(key)));
  return {
    axis: params.get("axis") === "time" ? "time" : "step",
    range: from < to && Number.isFinite(to - from) ? [from, to] : undefined,
    smooth: smooth >= 0 && smooth <= 1 ? smooth : 0,
    log: params.has("log"),
  };
}

const zoomTo = (range) => setParams({ from: range && +range[0].toFixed(1), to: range && +range[1].toFixed(1) });

export function drawControls(parent, lastStep, more) {
  redraw(parent, [look(), more?.data], ([{ axis, range, smooth, log }]) => {
    const input = (key, properties) => h("input", { "data-key": key, ...properties });
    const edge = (key, index) => input(key, { type: "number", value: range ? Math.round(range[index]) : "", onchange: zoomToTyped });
    const edges = [edge("from", 0), edge("to", 1)];
    function zoomToTyped() {
      zoomTo([+edges[0].value, edges[1].value === "" ? lastStep() : +edges[1].value]);
    }
    return [
      h("label", {}, t("Axis"), select(t("Axis"), [["step", t("Step")], ["time", t("Time")]], axis, (value) => setParams({ axis: value, from: null, to: null }))),
      h("label", {}, t("Smoothing"), input("smooth", { type: "range", max: 1, step: 0.05, value: smooth, onchange: (event) => setParams({ smooth: event.target.value }) })),
      h("label", {}, input("log", { type: "checkbox", checked: log, onchange: (event) => setParams({ log: event.target.checked ? 1 : null }) }), t("Log scale")),
      axis === "step" && h("span.row", {}, h("label", {}, t("from"), edges[0]), h("label", {}, t("to"), edges[1])),
      h("button", { "data-key": "reset", disabled: !range, title: t("Drag over a chart to zoom."), onclick: () => zoomTo() }, t("Reset zoom")),
      more?.build(),
    ];
  });
}

export class Curves extends Plot {
  constructor(title, options) {
    super(title, { ...options, onzoom: zoomTo });
  }

  /** Each line is a `run`, a `tag` and a `label`. The server thins what is in view, so a zoom brings more detail. */
  async show(lines, findings = []) {
    const view = look();
    const state = JSON.stringify([view, themed("text"), lines.map(({ run, tag }) => [run.name, tag, run.last_progress, run.metrics]), findings.length]);
    if (state === this.shown) return;
    const query = { axis: view.axis, smooth: view.smooth, from: view.range?.[0], to: view.range?.[1] };
    const answers = await Promise.all(lines.map(({ run, tag }) => get("run/points", { name: run.name, tag, ...query })));
    const time = view.axis === "time";
    const traces = answers.flatMap((points, index) => tracesOf(points, asText(lines[index].label), color(index), time));
    const places = findings.map((finding) => ({ x: placeOf(finding, answers[0], time), text: nameOf(finding.kind) }));
    await this.draw(traces, { time, range: view.range, log: view.log, ...marks(places.filter(({ x }) => x != null), this.element.matches(".wide")) });
    this.shown = this.area._dragging ? null : state;
  }
}

function tracesOf({ steps, times, values, smoothed }, name, tint, time) {
  // A resume takes the step back, and no line may join the two attempts.
  const order = steps.flatMap((step, index) => (step < steps[index - 1] ? [null, index] : [index]));
  const x = order.map((index) => (index === null ? null : time ? asDate(times[index]) : steps[index]));
  const column = (all) => order.map((index) => (typeof all[index] === "number" ? all[index] : null));
  const line = { x, name, legendgroup: name, mode: x.length <= DOTTED_UP_TO ? "lines+markers" : "lines", marker: { size: 5 }, line: { color: tint, width: 1.6 } };
  if (!smoothed || x.length < SMOOTHED_FROM) return [{ ...line, y: column(values) }];
  const under = { opacity: 0.3, showlegend: false, line: { color: tint, width: 1 } };
  return [{ ...line, ...under, y: column(values) }, { ...line, y: column(smoothed), hoverinfo: "skip" }];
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
