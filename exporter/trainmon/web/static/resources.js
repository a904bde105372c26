// GPUs as they are now and over time: all of the host's, or those of one run.
import { get } from "./api.js";
import { bar, figures, h, redraw, select } from "./dom.js";
import { Plot, asDate, color, themed } from "./plot.js";
import { route, setParams } from "./route.js";
import { linkTo } from "./runs.js";
import { t } from "./words.js";

export const HOT = 85;
const [TIGHT, FULL] = [80, 90];
const GAP_ROWS = 3; // a longer gap is a time in which nothing was read
const PERIODS = [[900, "15", "min"], [3600, "1", "h"], [21_600, "6", "h"], [86_400, "24", "h"], [604_800, "7", "d"]];
const CHARTS = [
  { key: "utilization", title: "Utilisation", y: { ticksuffix: "%", range: [0, 102] }, limits: [] },
  { key: "memory", title: "Memory", y: { ticksuffix: "%", range: [0, 102] }, limits: [[TIGHT, "bar-warning"], [FULL, "critical"]] },
  { key: "temperature", title: "Temperature", y: { ticksuffix: " °C" }, limits: [[HOT, "critical"]] },
  { key: "power", title: "Power", y: { ticksuffix: " W", rangemode: "tozero" }, limits: [] },
];

export function resourcesView() {
  const [controls, note, tiles] = [h("div.row"), h("p.faint"), h("div.tiles")];
  const plots = CHARTS.map(({ title }) => new Plot(t(title), { onzoom: (range) => setParams({ from: range?.[0], to: range?.[1] }) }));
  const charts = h("div.charts", {}, plots.map((plot) => plot.element));

  async function update({ gpus, time }, run) {
    const { params } = route();
    const own = gpus.filter((gpu) => !run?.gpus.length || run.gpus.includes(gpu.uuid));
    const [from, to] = ["from", "to"].map((key) => parseFloat(params.get(key)));
    const period = run ? null : +params.get("period") || 3600;
    const zoomed = from < to;
    const range = zoomed ? [from, to] : run ? [run.began ?? run.last_progress ?? time, run.stopped ?? time] : [time - period, time];
    note.textContent = !gpus.length ? t("No GPU was found. “trainmon doctor” says why.") : run && !run.gpus.length ? t("This run's GPUs are not known, so all are shown.") : "";
    charts.hidden = controls.hidden = !gpus.length;
    redraw(tiles, run?.ended ? [] : own, (shown) => shown.map(tile));
    redraw(controls, [period, zoomed], () => [
      period && h("label", {}, t("Period"), select(t("Period"), PERIODS.map(([seconds, count, unit]) => [seconds, `${count} ${t(unit)}`]), period, (value) => setParams({ period: value, from: null, to: null }))),
      h("button", { "data-key": "reset", disabled: !zoomed, onclick: () => setParams({ from: null, to: null }) }, t("Reset zoom")),
    ]);
    if (!gpus.length) return;
    const readings = await get("gpus", { from: range[0], to: range[1] });
    await Promise.all(CHARTS.map(({ key, y, limits }, index) => {
      const traces = own.filter((gpu) => readings[gpu.uuid]).map((gpu) => trace(gpu, readings[gpu.uuid], key));
      const shapes = limits.map(([at, tint]) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: at, y1: at, line: { color: themed(tint), width: 1, dash: "dash" } }));
      return plots[index].draw(traces, { time: true, range: zoomed ? range : undefined, y, shapes });
    }));
  }
  return { element: h("div.stack", {}, note, tiles, controls, charts), update };
}

function trace(gpu, readings, key) {
  const { times } = readings;
  const usual = times.slice(1).map((time, index) => time - times[index]).sort((a, b) => a - b)[times.length >> 1];
  const order = times.flatMap((time, index) => (time - times[index - 1] > GAP_ROWS * usual ? [null, index] : [index]));
  return {
    name: `GPU ${gpu.index}`, mode: times.length < 5 ? "lines+markers" : "lines", line: { color: color(gpu.index), width: 1.6 },
    x: order.map((index) => (index === null ? null : asDate(times[index]))),
    y: order.map((index) => readings[key][index] ?? null),
  };
}

function tile(gpu) {
  const level = gpu.memory >= FULL ? "critical" : gpu.memory >= TIGHT ? "warning" : "plain";
  const shown = (value, unit) => (value == null ? "–" : `${Math.floor(value)}${unit}`);
  return h("section.card", {},
    h("h2", {}, `GPU ${gpu.index} `, gpu.up ? h("small.faint", {}, gpu.name) : h("span.critical", {}, t("lost"))),
    figures([
      [t("Utilisation"), shown(gpu.utilization, "%")],
      [t("Temperature"), shown(gpu.temperature, " °C"), gpu.temperature > HOT ? "critical" : ""],
      [t("Memory"), shown(gpu.memory, "%"), level],
      [t("Power"), shown(gpu.power, " W")],
    ]),
    gpu.memory != null && bar(gpu.memory / 100, level),
    gpu.runs.map((name) => h("p", {}, linkTo(name, gpu.index))));
}
