// One run: its heading, and a tab for each of its views.
import { address, get } from "./api.js";
import { consoleView } from "./console.js";
import { h, redraw } from "./dom.js";
import { labelOf } from "./names.js";
import { progressView } from "./progress.js";
import { resourcesView } from "./resources.js";
import { runLink } from "./route.js";
import { stateBadge, tagBadges } from "./runs.js";
import { samplesView } from "./samples.js";
import { settingsView } from "./settings.js";
import { timelineView } from "./timeline.js";
import { nameOf, t } from "./words.js";

const MAX_TITLE = 120;
const TABS = new Map([
  ["", ["Progress", progressView]],
  ["timeline", ["Timeline", timelineView]],
  ["console", ["Console", consoleView]],
  ["resources", ["Resources", resourcesView]],
  ["samples", ["Samples", samplesView]],
  ["settings", ["Settings", settingsView]],
]);

export function runView(name, wanted) {
  const current = TABS.has(wanted) ? wanted : "";
  const body = TABS.get(current)[1](name);
  const [title, facts, description] = [h("h1.name", { title: name }), h("span.row"), h("p.faint.written")];
  const tabs = [...TABS].map(([key, [title]]) => h("a", { href: runLink(name, key), "aria-current": key === current && "page", "data-key": `tab ${key}` }, t(title)));
  const heading = h("div.row", {}, title, facts, h("a.push", { href: address("run/csv", { name }), download: "" }, t("Export CSV")));

  async function update(overview) {
    const listed = overview.runs.find((run) => run.name === name);
    body.element.hidden = !listed;
    redraw(title, listed?.title || (name.length > MAX_TITLE ? labelOf(name) : name));
    if (!listed) {
      redraw(facts, null);
      redraw(description, t("No run has this name."));
      return;
    }
    const run = await get("run", { name });
    const previous = overview.runs.some((each) => each.name === run.previous) && run.previous;
    redraw(facts, [listed, previous, run.phase, run.attempt, run.ranks], () => [
      listed.title && h("span.faint.name", {}, name),
      h("span", {}, stateBadge(listed)),
      [run.state === "running" && nameOf(run.phase), run.attempt > 1 && t("attempt {}", run.attempt), run.ranks > 1 && t("{} ranks", run.ranks)].map((each) => each && h("span.faint", {}, each)),
      previous && h("a", { href: runLink(previous), title: previous }, t("Earlier run of this name")),
      h("span", {}, tagBadges(listed.tags)),
    ]);
    redraw(description, run.description);
    await body.update(overview, run);
  }
  return { element: h("div.stack", {}, heading, description, h("nav.tabs", {}, tabs), body.element), update };
}
