// A run's traceback, and the end of what it has printed.
import { get } from "./api.js";
import { h, redraw } from "./dom.js";
import { t } from "./words.js";

const OUTPUT = "<output>"; // The exporter's name for what `trainmon run` has seen.

export function consoleView(name) {
  const element = h("div.stack");
  const card = (title, text) => h("section.card", { "data-key": title }, h("h2.name", {}, title), h("pre.console", { tabIndex: 0 }, text.split(/(?<=\n)/).map(line)));
  // Each line is an element with its own key, so that selected text stays selected while the log moves on.
  const line = (text) => h("span", { "data-key": text }, text);

  async function update() {
    const { traceback, logs } = await get("run/console", { name });
    const scrolledUp = [...element.querySelectorAll("pre")].filter((box) => box.scrollTop + box.clientHeight < box.scrollHeight - 4);
    redraw(element, [traceback, logs], () => [
      traceback && card(t("Traceback"), traceback),
      logs.map(({ path, text }) => card(path.replace(OUTPUT, t("End of the output")), text)),
      h("p.faint", {}, t(logs.length ? "This is the last 16 KB of each log, with secrets masked." : "No output is known. Start the job with “trainmon run”, or write its output to a .log file beside its other logs.")),
    ]);
    for (const box of element.querySelectorAll("pre")) if (!scrolledUp.includes(box)) box.scrollTop = box.scrollHeight;
  }
  return { element, update };
}
