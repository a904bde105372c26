// The left column: every run, with filters and a tick box for comparing.
import { bar, h, redraw, select } from "./dom.js";
import { number, shortened, steps } from "./format.js";
import { compareLink, route, runLink } from "./route.js";
import { nameOf, t } from "./words.js";

const STATES = ["running", "paused", "stalled", "finished", "failed", "ended"];
const MAX_SHOWN = 200;

/** A critical finding is shown beside any state that does not already say so. */
export function stateBadge({ state, health }) {
  const hidden = health === "critical" && !["stalled", "failed"].includes(state);
  return h(`span.state.${hidden ? health : state}`, {}, nameOf(state), hidden && `, ${nameOf(health)}`);
}

export const linkTo = (name, key, view) => h("a", { href: runLink(name, view), title: name, "data-key": `${key} ${name}` }, shortened(name));
export const tagBadges = (tags) => tags.map((tag) => h("span.tag", {}, tag));

export function runList(parent) {
  const filter = { name: "", state: "", tag: "" };
  const [tagChoice, list] = [h("span"), h("ul.runs")];
  let runs = [];
  const narrow = (key) => (value) => draw(runs, Object.assign(filter, { [key]: value }));
  tagChoice.style.display = "contents";
  parent.setAttribute("aria-label", t("Runs"));
  parent.append(
    h("h2", {}, t("Runs")),
    h("div.filters", {},
      h("input", { type: "search", placeholder: t("Filter by name"), "aria-label": t("Filter by name"), oninput: (event) => narrow("name")(event.target.value) }),
      select(t("State"), [["", t("Any state")], ...STATES.map((state) => [state, nameOf(state)])], "", narrow("state")),
      tagChoice),
    list,
  );

  function draw(latest) {
    runs = latest;
    const tags = [...new Set([filter.tag, ...runs.flatMap((run) => run.tags)])].filter(Boolean).sort();
    redraw(tagChoice, tags, () => select(t("Any tag"), [["", t("Any tag")], ...tags.map((tag) => [tag, tag])], filter.tag, narrow("tag")));
    const matching = runs.filter(
      (run) => run.name.toLowerCase().includes(filter.name.toLowerCase()) && [run.state, ""].includes(filter.state) && [...run.tags, ""].includes(filter.tag),
    );
    const { page, name, params } = route();
    const ticked = page === "compare" ? params.getAll("run") : [];
    const shown = matching.slice(0, MAX_SHOWN);
    // Rows stay in place and only their insides change, or a click could land on one that is being replaced.
    redraw(list, [shown.map((run) => run.name), name, ticked, matching.length, runs.length], () => [
      shown.map((run) => row(run.name, page === "run" ? name : null, ticked)),
      matching.length > MAX_SHOWN && h("li.faint", {}, t("{} more; narrow the filter.", matching.length - MAX_SHOWN)),
      runs.length > 0 && !matching.length && h("li.faint", {}, t("No run matches.")),
    ]);
    list.querySelectorAll(".facts").forEach((facts, index) => redraw(facts, { ...shown[index], updated: 0 }, factsOf));
  }
  return draw;
}

function row(name, current, ticked) {
  const toggle = (event) => {
    const others = (ticked.length || !current ? ticked : [current]).filter((each) => each !== name);
    location.hash = compareLink(event.target.checked ? [...others, name] : others);
  };
  const facts = h("div.facts");
  facts.style.pointerEvents = "none";
  return h("li", {},
    h("input", { type: "checkbox", checked: ticked.includes(name), "aria-label": t("Compare {}", name), title: t("Compare"), "data-key": `tick ${name}`, onchange: toggle }),
    h("a", { href: runLink(name), "aria-current": name === current && "page", "data-key": `open ${name}` }, h("b", { title: name }, shortened(name, 48)), facts));
}

function factsOf(run) {
  return [
    h("small", {}, stateBadge(run), run.step != null && ` · ${run.total_steps ? steps(run.step, run.total_steps) : t("step {}", steps(run.step))}`),
    h("div", {}, run.loss != null && h("small", {}, `${t("Loss")} ${number(run.loss)} `), tagBadges(run.tags)),
    run.total_steps > 0 && bar(run.step / run.total_steps, run.state),
  ];
}
