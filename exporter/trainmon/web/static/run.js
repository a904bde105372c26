// One run: its heading, and a tab for each of its views.
import { address, get } from "./api.js";
import { h, redraw } from "./dom.js";
import { shortened } from "./format.js";
import { progressView } from "./progress.js";
import { resourcesView } from "./resources.js";
import { runLink } from "./route.js";
import { stateBadge, tagBadges } from "./runs.js";
import { samplesView } from "./samples.js";
import { settingsView } from "./settings.js";
import { timelineView } from "./timeline.js";
import { nameOf, t } from "./words.js";

const TABS = new Map([
  ["", ["Progress", progressView]],
  ["timeline", ["Timeline", timelineView]],
  ["resources", ["Resources", resourcesView]],
  ["samples", ["Samples", samplesView]],
  ["settings", ["Settings", settingsView]],
]);

export function runView(name, wanted) {
  const current = TABS.has(wanted) ? wanted : "";
  const body = TABS.get(current)[1](name);
  const [facts, description] = [h("span.row"), h("p.faint")];
  const tabs = [...TABS].map(([key, [title]]) => h("a", { href: runLink(name, key), "aria-current": key === current && "page", "data-key": `tab ${key}` }, t(title)));
  const heading = h("div.row", {}, h("h1", { title: name }, shortened(name, 120)), facts, h("a.push", { href: address("run/csv", { name }), download: "" }, t("Export CSV")));

  async function update(overview) {
    body.element.hidden = !overview.runs.some((run) => run.name === name);
    if (body.element.hidden) {
      description.textContent = t("No run has this name.");
      return;
    }
    const run = await get("run", { name });
    redraw(facts, [run.state, run.health, run.previous, run.phase, run.attempt, run.ranks, run.tags], () => [
      stateBadge(run),
      [run.state === "running" && nameOf(run.phase), run.attempt > 1 && t("attempt {}", run.attempt), run.ranks > 1 && t("{} ranks", run.ranks)].map((each) => each && h("span.faint", {}, each)),
      run.previous && h("a", { href: runLink(run.previous), title: run.previous }, t("Earlier run of this name")),
      h("span", {}, tagBadges(run.tags)),
    ]);
    description.textContent = run.description;
    await body.update(overview, run);
  }
  return { element: h("div.stack", {}, heading, description, h("nav.tabs", {}, tabs), body.element), update };
}
