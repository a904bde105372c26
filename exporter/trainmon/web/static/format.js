import { language, t } from "./words.js";

/** The API gives NaN and the infinities as text. */
export function number(value, extraDigits = 0) {
  if (typeof value !== "number") return value;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(2 + extraDigits);
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: extraDigits } : { maximumSignificantDigits: 4 + extraDigits });
}

/** Return a format with up to two more digits, if these values need them to be told apart. */
export function formatFor(values) {
  const distinct = (extraDigits) => new Set(values.map((value) => number(value, extraDigits))).size;
  const extraDigits = [0, 1, 2].find((each) => distinct(each) === distinct(2));
  return (value) => number(value, extraDigits) ?? "–";
}

export const whole = (value) => value?.toLocaleString("en");
export const steps = (step, total) => (step == null ? null : whole(step) + (total ? ` / ${whole(total)}` : ""));

export function duration(seconds) {
  if (seconds == null) return null;
  const all = Math.round(seconds);
  const parts = [[all / 86400, "d"], [(all % 86400) / 3600, "h"], [(all % 3600) / 60, "min"], [all % 60, "s"]];
  const first = parts.findIndex(([count], index) => count >= 1 || index === 3);
  return parts.slice(first, first + 2).map(([count, unit]) => `${Math.floor(count)} ${t(unit)}`).join(" ");
}

export function moment(seconds) {
  const style = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  const date = new Date(seconds * 1000);
  return date.toLocaleString(language, date.getFullYear() === new Date().getFullYear() ? style : { ...style, year: "numeric" });
}

/** A finding or a summary, in the page's language. */
export const worded = (item) => (language === "zh" && item.zh ? { ...item, ...item.zh } : item);
