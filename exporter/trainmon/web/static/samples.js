// Histograms, text and images from a run's log files: one tag of each kind at a time.
import { address, get } from "./api.js";
import { h, redraw, select } from "./dom.js";
import { number, whole } from "./format.js";
import { shortNames } from "./names.js";
import { Plot, color, themed } from "./plot.js";
import { route, setParams } from "./route.js";
import { t } from "./words.js";

export function samplesView() {
  const none = h("p.faint", {}, t("This run has logged no histogram, text or image."));
  const sections = [section("histogram", "Histograms", histogram), section("image", "Images", image), section("text", "Text", text)];
  return {
    element: h("div.stack", {}, none, sections.map(({ element }) => element)),
    update(_, run) {
      none.hidden = run.media.length > 0;
      return Promise.all(sections.map((each) => each.update(run)));
    },
  };
}

function section(kind, title, makeBody) {
  const choice = h("span.push");
  const { element, show } = makeBody(t(title), choice, `${kind}_step`);
  const thinned = element.appendChild(h("p.faint.note"));
  let shown;
  async function update(run) {
    const items = run.media.filter((each) => each.kind === kind);
    const item = items.find(({ tag }) => tag === route().params.get(kind)) ?? items[0];
    element.hidden = !item;
    const state = JSON.stringify([item, items.length, themed("text")]);
    if (!item || state === shown) return;
    const tags = [...shortNames(items.map(({ tag }) => tag), 32)];
    redraw(choice, [tags, item.tag], () => select(t(title), tags, item.tag, (tag) => setParams({ [kind]: tag })));
    await show({ name: run.name, tag: item.tag }, item.steps);
    redraw(thinned, item.thinned && t("Only some of the logged steps are kept, evenly spread."));
    shown = state;
  }
  return { element, update };
}

function histogram(title, corner) {
  const plot = new Plot(title, { wide: true, corner });
  async function show(query) {
    const { steps, edges, shares, quantiles, outliers } = await get("run/histogram", query);
    const density = {
      type: "heatmap", x: steps, y: edges, z: shares, transpose: true, showscale: false, hoverinfo: "skip",
      colorscale: [[0, "rgba(59,130,246,0)"], [0.15, "rgba(59,130,246,0.35)"], [1, "rgba(59,130,246,1)"]],
    };
    const line = (index, name, dash) => ({ x: steps, y: quantiles.map((each) => each[index]), name, mode: "lines", line: { color: color(1), width: 1.4, dash } });
    await plot.draw([density, line(5, "95%", "dot"), line(3, t("median")), line(1, "5%", "dot")], { y: outliers ? { range: [edges[0], edges.at(-1)], autorange: false } : {} });
    redraw(plot.note, outliers && t("Outliers are counted at the edges. The values reach from {} to {}.", ...outliers.map((value) => number(value))));
  }
  return { element: plot.element, show };
}

/** A slider over the steps. It follows the newest until the reader moves it, and then holds that step. */
function stepper(title, corner, key, itemsAt) {
  const [label, content] = [h("span.faint"), h("div.samples")];
  let [logged, steps, held, shownTag] = [[], [], route().params.has(key) ? +route().params.get(key) : null, null];
  const slider = h("input.steps", { type: "range", max: 0, "aria-label": `${title}: ${t("Step")}`, oninput, onchange: () => setParams({ [key]: held }) });
  function oninput() {
    held = slider.value === slider.max ? null : steps[slider.value];
    setSteps(logged, shownTag);
    if (logged.includes(held)) draw();
  }
  function draw() {
    const step = steps[slider.value];
    redraw(label, t("step {}", whole(step)));
    const items = itemsAt(step, logged.flatMap((each, index) => (each === step ? [index] : [])));
    redraw(content, items.map((item) => item.outerHTML), () => items);
  }
  /** Another tag opens at the step nearest to the one that was held. */
  function setSteps(latest, tag) {
    const same = tag === shownTag;
    if (!same && held != null) held = latest.reduce((best, step) => (Math.abs(step - held) < Math.abs(best - held) ? step : best), latest[0]);
    [logged, shownTag] = [latest, tag];
    // The exporter thins old steps as the run grows, and the one in view must not go with them.
    steps = [...new Set(held == null ? latest : [...latest, held])].sort((a, b) => a - b);
    slider.max = steps.length - 1;
    slider.value = steps.indexOf(held ?? latest.at(-1));
    if (steps.length && (held == null || !same)) draw();
  }
  return { setSteps, element: h("section.card", {}, h("h2.row", {}, title, corner), h("div.row", {}, slider, label), content) };
}

function image(title, corner, key) {
  let query;
  const picture = (step, index) => h("img.sample", { alt: query.tag, src: address("run/image", { ...query, step, index }) });
  const { element, setSteps } = stepper(title, corner, key, (step, places) => places.map((_, index) => picture(step, index)));
  function show(chosen, steps) {
    query = chosen;
    setSteps(steps, chosen.tag);
  }
  return { element, show };
}

function text(title, corner, key) {
  let texts = [];
  const { element, setSteps } = stepper(title, corner, key, (_, places) => places.map((place) => h("pre", { tabIndex: 0 }, texts[place])));
  async function show(query) {
    const answer = await get("run/text", query);
    texts = answer.texts;
    setSteps(answer.steps, query.tag);
  }
  return { element, show };
}
