// A run's display name, tags and description, which can be edited, its settings, and the button that deletes it.
import { send } from "./api.js";
import { actions, h, redraw, table } from "./dom.js";
import { deleteRuns, draftKey } from "./runs.js";
import { t } from "./words.js";

export function settingsView(name) {
  let id, state; // An edit goes to the run that was shown, even if its name has passed to another since.
  const fields = { title: h("input", { maxLength: 200, placeholder: name }), tags: h("textarea", { rows: 2 }), description: h("textarea", { rows: 4 }) };
  const [status, config] = [h("span", { role: "status" }), h("div.stack")];
  // The draft holds only the fields that were edited, so that saving them cannot undo another window's edit.
  const draft = () => JSON.parse(sessionStorage.getItem(draftKey(name)) ?? "{}");
  const keepDraft = (edited) => sessionStorage.setItem(draftKey(name), JSON.stringify(edited));
  const say = (textContent, className = "faint") => Object.assign(status, { textContent, className });

  async function save(event) {
    event.preventDefault();
    const sent = draft();
    try {
      await send("PUT", "run/notes", { ...sent, tags: sent.tags?.split("\n").map((tag) => tag.trim()).filter(Boolean) }, { name, id });
      keepDraft(Object.fromEntries(Object.entries(draft()).filter(([key, text]) => text !== sent[key])));
      say(t("Saved."));
      dispatchEvent(new Event("changed"));
    } catch (error) {
      say(error.message, "critical");
    }
  }

  for (const [key, field] of Object.entries(fields)) {
    field.oninput = () => {
      keepDraft({ ...draft(), [key]: field.value });
      say(t("Not saved yet."), "warning");
    };
  }
  if (Object.keys(draft()).length) say(t("Not saved yet."), "warning");

  const form = h("form.card.stack", { onsubmit: save },
    h("label.stack", {}, t("Display name"), fields.title),
    h("label.stack", {}, t("Tags, one on each line"), fields.tags),
    h("label.stack", {}, t("Description"), fields.description),
    h("div.row", {}, h("button", {}, t("Save")), status));
  const remove = actions([t("Delete this run"), () => deleteRuns([{ name, id, state }]) && (location.hash = "#/runs")]);

  function update(_, run) {
    ({ id, state } = run);
    const texts = { title: run.title, tags: run.tags.join("\n"), description: run.description, ...draft() };
    for (const [key, field] of Object.entries(fields)) if (field.value !== texts[key]) field.value = texts[key];
    const card = (title, values) => Object.keys(values).length > 0 && h("section.card", {}, h("h2", {}, title), table(null, Object.entries(values).map(([key, value]) => [key, `${value}`]), "pairs"));
    redraw(config, [run.config, run.setup], () => [
      card(t("Settings"), run.config) || h("p.faint", {}, t("No settings are known.")),
      card(t("Code and environment"), run.setup),
    ]);
  }
  return { element: h("div.stack", {}, form, config, remove), update };
}
