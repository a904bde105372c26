// The top bar, with the choice of theme and language.
import { h } from "./dom.js";
import { language, t } from "./words.js";

/** Returns the element that shows the host's name. */
export function drawHeader(parent, onThemeChange) {
  const root = document.documentElement;
  const host = h("span.faint");
  const themeButton = h("button", {
    onclick() {
      localStorage.setItem("theme", root.dataset.theme === "dark" ? "light" : "dark");
      applyTheme();
      onThemeChange();
    },
  });

  function applyTheme() {
    root.dataset.theme = localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
    themeButton.textContent = t(root.dataset.theme === "dark" ? "Light" : "Dark");
  }

  function switchLanguage() {
    localStorage.setItem("language", language === "zh" ? "en" : "zh");
    location.reload();
  }

  root.lang = language === "zh" ? "zh-CN" : "en";
  applyTheme();
  parent.append(
    h("button.skip", { onclick: () => document.getElementById("view").focus() }, t("Skip to the content")),
    h("a.brand", { href: "#/" }, "trainmon"), host, h("a", { href: "#/" }, t("Overview")), h("a", { href: "#/runs" }, t("Runs table")),
    h("button.push", { onclick: switchLanguage }, language === "zh" ? "English" : "中文"), themeButton,
  );
  return host;
}
