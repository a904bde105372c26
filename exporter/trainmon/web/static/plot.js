// The one place that knows Plotly's layout and events.
import { h } from "./dom.js";
import { t } from "./words.js";

// Red is kept for findings.
const PALETTE = ["#3b82f6", "#f59e0b", "#10b981", "#a855f7", "#06b6d4", "#84cc16", "#d946ef", "#94a3b8"];
export const color = (index) => PALETTE[index] ?? `hsl(${Math.round(index * 137.5) % 360}, 65%, ${38 + 11 * (index % 3)}%)`;
export const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads some HTML in names and labels. */
export const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

let loading;

/** A script that failed is tried again at the next draw. */
function loadPlotly() {
  loading ??= new Promise((onload, fail) => {
    function onerror({ target }) {
      target.remove();
      loading = null;
      fail(new Error(t("The script that draws charts did not load. Trying again.")));
    }
    document.head.append(h("script", { src: "monitor/plotly.js", onload, onerror }));
  });
  return loading;
}

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.data && target.offsetWidth) Plotly.Plots.resize(target).catch(() => {});
});

// Plotly's dates have no time zone, so they are given as the reader's clock shows them.
export const asDate = (seconds) => new Date((seconds - new Date(seconds * 1000).getTimezoneOffset() * 60) * 1000).toJSON()?.slice(0, -1);
const fromDate = (text) => new Date((text.length > 10 ? text.replace(" ", "T") : `${text}T00`).replace(/T(\d\d)$/, "T$1:00")) / 1000;

/** An open edge is where the points end. */
function edgesOf([from, to], traces) {
  if ((from ?? to) == null) return undefined;
  const places = [from, to, ...traces.flatMap((trace) => trace.x)].filter((x) => x != null);
  return [from ?? places.reduce((a, b) => (b < a ? b : a)), to ?? places.reduce((a, b) => (b > a ? b : a))];
}

export class Plot {
  /** `onzoom` gets the new range of the x axis, or nothing for a reset. Without it the plot cannot be zoomed. */
  constructor(title, { wide = false, onzoom, onhide, corner, legend } = {}) {
    Object.assign(this, { onzoom, onhide, legend, note: h("p.faint.note"), hidden: new Set() });
    this.area = h("div.plot", { role: "img", "aria-label": title });
    this.element = h(`section.card.${wide ? "wide" : ""}`, {}, h("h2.row", {}, title, corner), this.area, this.note);
  }

  async draw(traces, { time = false, range = [], log = false, y = {}, shapes = [], annotations = [] } = {}) {
    await loadPlotly();
    const { area } = this;
    if (!area.isConnected || area._dragging) return;
    const axis = { gridcolor: themed("line"), zeroline: false, automargin: true };
    const empty = traces.every((trace) => !trace.x.length);
    const edges = edgesOf(range.map((edge) => (edge != null && time ? asDate(edge) : edge)), traces);
    for (const trace of traces) trace.visible = this.hidden.has(trace.legendgroup) ? "legendonly" : true;
    const lines = new Set(traces.map((trace) => trace.name)).size;
    // A long legend takes half of the height, and a label with every line's value would not fit.
    const crowded = area.classList.toggle("crowded", lines > PALETTE.length);
    const layout = {
      margin: { l: 44, r: 10, t: 8, b: 24 },
      paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      font: { color: themed("faint"), size: 11, family: getComputedStyle(area).fontFamily },
      hovermode: crowded ? "closest" : "x unified", hoverlabel: { bgcolor: themed("card"), font: { color: themed("text") }, namelength: -1 },
      dragmode: this.onzoom ? "zoom" : false,
      showlegend: this.legend || lines > 1,
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal", itemdoubleclick: false },
      xaxis: { ...axis, type: time ? "date" : "linear", tickangle: 0, nticks: Math.round(area.offsetWidth / (time ? 110 : 70)), range: edges, autorange: !edges, fixedrange: !this.onzoom, visible: !empty },
      yaxis: { ...axis, type: log ? "log" : "linear", tickformat: "~g", hoverformat: ".5~g", fixedrange: true, visible: !empty, ...y },
      shapes,
      annotations: empty ? [{ text: t("No points."), xref: "paper", yref: "paper", showarrow: false }] : annotations,
    };
    const first = !area.data;
    await Plotly.react(area, traces, layout, { displayModeBar: false, doubleClick: "autosize", showTips: false });
    if (first) this.listen();
  }

  listen() {
    resizing.observe(this.area);
    // Plotly would remember a hidden line by its place, which another takes when a line is removed.
    this.area.on("plotly_legendclick", ({ data, curveNumber }) => {
      const { legendgroup } = data[curveNumber];
      if (legendgroup != null && !this.hidden.delete(legendgroup)) this.hidden.add(legendgroup);
      this.onhide?.([...this.hidden]);
    });
    this.area.on("plotly_relayout", (change) => {
      const { type, range } = this.area.layout.xaxis;
      if (change["xaxis.autorange"]) this.onzoom?.();
      else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) this.onzoom?.(type === "date" ? range.map(fromDate) : range);
    });
  }
}

export function release(parent) {
  for (const area of parent.querySelectorAll(".plot")) {
    resizing.unobserve(area);
    if (area.data) Plotly.purge(area);
  }
}
