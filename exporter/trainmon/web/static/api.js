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
  // The exporter's own errors are plain text. Anything else is the page of a proxy or a login in between.
  const type = answer.headers.get("Content-Type") ?? "";
  if (answer.ok && type.startsWith("application/json")) return answer.json();
  const own = !answer.ok && type.startsWith("text/plain") && (await answer.text()).trim();
  throw new Error(own || t("The exporter does not answer. A server in between says: HTTP {}.", answer.status));
}

export const send = (method, path, content, query = {}) => get(path, query, { method, body: JSON.stringify(content) });
