// GPUs as they are now and over time: all of the host's, or those of one run.
import { get } from "./api.js";
import { bar, figures, h, redraw, select, table, withCode } from "./dom.js";
import { Plot, asDate, asText, color, themed } from "./plot.js";
import { route, setParams } from "./route.js";
import { linkTo } from "./runs.js";
import { t } from "./words.js";

export const HOT = 85;
const [TIGHT, FULL] = [80, 90];
const GAP_ROWS = 3; // a longer gap is a time in which nothing was read
const MAX_HOLDERS = 4;
const POLLS_PER_ROW = 5;
const PERIODS = [[900, "15", "min"], [3600, "1", "h"], [21_600, "6", "h"], [86_400, "24", "h"], [604_800, "7", "d"]];
const CHARTS = [
  { key: "utilization", title: "Utilisation", y: { ticksuffix: "%", range: [0, 102] }, limits: [] },
  { key: "memory", title: "Memory", y: { ticksuffix: "%", range: [0, 102] }, limits: [[TIGHT, "bar-warning"], [FULL, "critical"]] },
  { key: "temperature", title: "Temperature", y: { ticksuffix: " °C" }, limits: [[HOT, "critical"]] },
  { key: "power", title: "Power", y: { ticksuffix: " W", rangemode: "tozero" }, limits: [] },
];

export function resourcesView() {
  const [controls, note, tiles, hours] = [h("div.row"), h("p.faint"), h("div.tiles"), h("div")];
  const plots = CHARTS.map(({ title }) => new Plot(t(title), { legend: true, onzoom: (range) => setParams({ from: range?.[0], to: range?.[1] }) }));
  const charts = h("div.charts", {}, plots.map((plot) => plot.element));

  async function update({ gpus, time, interval }, run) {
    const { params } = route();
    const own = gpus.filter((gpu) => !run?.gpus.length || run.gpus.includes(gpu.uuid));
    const [from, to] = ["from", "to"].map((key) => parseFloat(params.get(key)));
    const period = run ? null : +params.get("period") || 3600;
    const zoomed = from < to;
    const readings = Object.entries(await get("gpus", { name: run?.name, ...(zoomed ? { from, to } : period && { from: time - period }) }));
    readings.sort(([, a], [, b]) => a.index - b.index);
    const unknown = run && !run.gpus.length && readings.length > 0 && t("This run's GPUs are not known, so all are shown.");
    const none = !readings.length && !zoomed && t(gpus.length ? "No GPU readings are stored for this time." : "No GPU was found. “trainmon doctor” says why.");
    const models = run?.gpus.length > 0 && readings.map(([uuid, { index, name }]) => (index == null ? uuid : `GPU ${index}: ${name ?? uuid}`)).join(" · ");
    redraw(note, unknown || none || models);
    charts.hidden = Boolean(none);
    controls.hidden = Boolean(none && (run || !gpus.length));
    redraw(tiles, run?.ended ? [] : own, (shown) => shown.map(tile));
    redraw(controls, [period, zoomed], () => [
      period && h("label", {}, t("Period"), select(t("Period"), PERIODS.map(([seconds, count, unit]) => [seconds, `${count} ${t(unit)}`]), period, (value) => setParams({ period: value, from: null, to: null }))),
      h("button", { "data-key": "reset", disabled: !zoomed, onclick: () => setParams({ from: null, to: null }) }, t("Reset zoom")),
    ]);
    redraw(hours, period && gpus.length ? await get("gpus/hours", { seconds: period }).catch(() => []) : [], hoursTable);
    if (none) return;
    await Promise.all(CHARTS.map(({ key, y, limits }, index) => {
      const traces = readings.map(([uuid, each]) => trace(uuid, each, key, interval));
      const shapes = limits.map(([at, tint]) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: at, y1: at, line: { color: themed(tint), width: 1, dash: "dash" } }));
      return plots[index].draw(traces, { time: true, range: zoomed ? [from, to] : [], y, shapes });
    }));
  }
  return { element: h("div.stack", {}, note, tiles, controls, charts, hours), update };
}

function trace(uuid, readings, key, interval) {
  const { times, index: gpu } = readings;
  const median = times.slice(1).map((time, index) => time - times[index]).sort((a, b) => a - b)[times.length >> 1];
  const usual = Math.max(median ?? 0, POLLS_PER_ROW * interval);
  const order = times.flatMap((time, index) => (time - times[index - 1] > GAP_ROWS * usual ? [null, index] : [index]));
  return {
    name: asText(gpu == null ? uuid : `GPU ${gpu}`), legendgroup: uuid, mode: times.length < 5 ? "lines+markers" : "lines", line: { color: color(gpu ?? 0), width: 1.6 },
    x: order.map((index) => (index === null ? null : asDate(times[index]))),
    y: order.map((index) => readings[key][index] ?? null),
  };
}

function tile(gpu) {
  const level = gpu.memory >= FULL ? "critical" : gpu.memory >= TIGHT ? "warning" : "plain";
  const shown = (value, unit) => (value == null ? "–" : `${Math.floor(value)}${unit}`);
  return h("section.card", {},
    h("h2", {}, `GPU ${gpu.index} `, gpu.up ? h("small.faint", {}, gpu.name) : h("span.critical", {}, t(gpu.needs === "reset" ? "needs a reset" : "lost"))),
    figures([
      [t("Utilisation"), shown(gpu.utilization, "%")],
      [t("Temperature"), shown(gpu.temperature, " °C"), gpu.temperature > HOT ? "critical" : ""],
      [t("Memory"), shown(gpu.memory, "%"), level],
      [t("Power"), shown(gpu.power, " W")],
    ]),
    gpu.memory != null && bar(gpu.memory / 100, level),
    gpu.runs.filter((name) => !gpu.holders?.some(({ run }) => run === name)).map((name) => h("p", {}, linkTo(name))),
    gpu.holders?.slice(0, MAX_HOLDERS).map(holder),
    gpu.out_of_reach && gpu.holders?.some(({ pid, run }) => pid && !run) && h("p.faint.hint", {}, withCode(t("To watch a job that is not a run yet, run `trainmon watch PID` on the host."))),
    gpu.holders?.length > MAX_HOLDERS && h("p.faint", {}, t("{} more processes", gpu.holders.length - MAX_HOLDERS)));
}

function holder({ user, process, pid, run, memory_bytes: bytes }) {
  const facts = [user, pid && `PID ${pid}`, bytes != null && `${(bytes / 2 ** 30).toFixed(1)} GiB`].filter(Boolean);
  return h("p.holder", {}, run ? linkTo(run) : process ?? t("A process"), " ", h("span.faint", {}, facts.join(" · ")));
}

function hoursTable(users) {
  const row = ({ user, busy_hours: busy, idle_hours: idle }) => [user, busy.toFixed(2), idle.toFixed(2)];
  return users.length > 0 && h("section.card", {},
    h("h2", {}, t("GPU-hours by user, in this period")), table([t("User"), t("Busy"), t("Idle")], users.map(row), "hours"));
}
