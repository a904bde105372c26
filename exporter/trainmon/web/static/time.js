// Where a run's time goes: one account that adds up, and each rank's wait.
import { h, table } from "./dom.js";
import { duration, number } from "./format.js";
import { nameOf, t } from "./words.js";

const MAX_RANKS = 16;
const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);

export function timeOf({ account, waits, summary, goodput }) {
  const total = Object.values(account).reduce((sum, seconds) => sum + seconds, 0);
  const parts = Object.entries(account).filter(([, seconds]) => seconds >= 0.5);
  const timed = waits.filter(({ data, peers }) => data != null || peers != null);
  // The slow rank is the one that waits least for its peers.
  const shown = timed.sort((one, other) => (one.peers ?? 0) - (other.peers ?? 0) || (other.data ?? 0) - (one.data ?? 0)).slice(0, MAX_RANKS);
  if (!parts.length && !shown.length) return null;
  const seen = total - (account.unseen ?? 0);
  const share = (name, seconds) => (name === "unseen" || name === "training" ? "" : ` (${percent(seconds / seen)})`);
  return [
    h("h2", {}, t("Where the time went")),
    h("p", {}, [
      goodput != null && t("Goodput {}", percent(goodput)),
      summary?.lost_gpu_hours >= 0.01 && t("{} GPU-hours lost", number(summary.lost_gpu_hours)),
      ...parts.map(([name, seconds]) => `${nameOf(name === "training" && goodput == null ? "working" : name)} ${duration(seconds)}${share(name, seconds)}`),
    ].filter(Boolean).join(" · ")),
    shown.length > 0 && table(["Rank", t("Waits for data"), t("Waits for peers")], shown.map(({ rank, data, peers }) => [String(rank), percent(data), percent(peers)])),
  ];
}
