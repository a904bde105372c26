// Addresses are relative, so the page also works below a proxy's path.
import { t } from "./words.js";

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  // From the origin, since `fetch` refuses an address that holds the password.
  return new URL(`api/${path}?${new URLSearchParams(given)}`, location.origin + location.pathname).href;
}

export async function get(path, query, { seconds = 60, ...options } = {}) {
  const answer = await fetch(address(path, query), { signal: AbortSignal.timeout(1000 * seconds), ...options }).catch(() => {
    throw new Error(t("The exporter does not answer."));
  });
  if (!answer.ok) throw new Error((await answer.text()).trim());
  return answer.json();
}

export const put = (path, query, content) => get(path, query, { method: "PUT", body: JSON.stringify(content) });
