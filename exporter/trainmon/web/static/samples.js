// Histograms, text and images from a run's log files: one tag of each kind at a time.
import { address, get } from "./api.js";
import { h, redraw, select } from "./dom.js";
import { whole } from "./format.js";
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
  const { element, show } = makeBody(t(title), choice);
  let shown;
  async function update(run) {
    const items = run.media.filter((each) => each.kind === kind);
    const item = items.find(({ tag }) => tag === route().params.get(kind)) ?? items[0];
    element.hidden = !item;
    const state = JSON.stringify([item, items.length, themed("text")]);
    if (!item || state === shown) return;
    const tags = items.map(({ tag }) => [tag, tag]);
    redraw(choice, [tags, item.tag], () => select(t(title), tags, item.tag, (tag) => setParams({ [kind]: tag })));
    await show({ name: run.name, tag: item.tag }, item.steps);
    shown = state;
  }
  return { element, update };
}

function histogram(title, corner) {
  const plot = new Plot(title, { wide: true, corner });
  async function show(query) {
    const { steps, edges, shares, quantiles } = await get("run/histogram", query);
    const density = {
      type: "heatmap", x: steps, y: edges, z: shares, transpose: true, showscale: false, hoverinfo: "skip",
      colorscale: [[0, "rgba(59,130,246,0)"], [0.15, "rgba(59,130,246,0.35)"], [1, "rgba(59,130,246,1)"]],
    };
    const line = (index, name, dash) => ({ x: steps, y: quantiles.map((each) => each[index]), name, mode: "lines", line: { color: color(1), width: 1.4, dash } });
    await plot.draw([density, line(5, "95%", "dot"), line(3, t("median")), line(1, "5%", "dot")]);
  }
  return { element: plot.element, show };
}

/** A slider over the steps. It follows the newest until the reader moves it. */
function stepper(title, corner, content, showStep) {
  const label = h("span.faint");
  let steps = [];
  const slider = h("input", { type: "range", max: 0, "aria-label": `${title}: ${t("Step")}`, oninput: draw });
  function draw() {
    label.textContent = t("step {}", whole(steps[slider.value]));
    showStep(+slider.value, steps[slider.value]);
  }
  function setSteps(latest) {
    const following = slider.value === slider.max;
    steps = latest;
    slider.max = steps.length - 1;
    if (following) slider.value = slider.max;
    if (steps.length) draw();
  }
  return { setSteps, element: h("section.card", {}, h("h2.row", {}, title, corner), h("div.row", {}, slider, label), content) };
}

function image(title, corner) {
  const picture = h("img.sample");
  let query;
  const { element, setSteps } = stepper(title, corner, picture, (_, step) => {
    Object.assign(picture, { alt: query.tag, src: address("run/image", { ...query, step }) });
  });
  function show(chosen, steps) {
    query = chosen;
    setSteps(steps);
  }
  return { element, show };
}

function text(title, corner) {
  const box = h("pre", { tabIndex: 0 });
  let texts = [];
  const { element, setSteps } = stepper(title, corner, box, (index) => (box.textContent = texts[index]));
  async function show(query) {
    const answer = await get("run/text", query);
    texts = answer.texts;
    setSteps(answer.steps);
  }
  return { element, show };
}
