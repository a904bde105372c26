"""A message before any chat's format, and where its link leads."""

from collections.abc import Sequence
from typing import Literal, NamedTuple
from urllib.parse import quote, urlsplit

import msgspec

from trainmon.model.address import is_loopback
from trainmon.notify.alert import Alert

Tone = Literal["bad", "good", "neutral"]
DIGEST = "Digest"  # A plain webhook knows the progress message by this alert name.


class Item(msgspec.Struct, frozen=True):
    """One alert, in the reader's language."""

    time: float
    problem: str
    run: str = ""
    host: str = ""
    rank: str = ""
    evidence: str = ""
    advice: tuple[str, ...] = ()
    action: str = ""
    report: tuple[str, ...] = ()  # These lines follow the problem.
    # The trainer wrote the problem for a person to read, so it is not masked as output is.
    own_words: bool = False
    cause: str = ""  # Crashes that share this are told as one.


class Message(msgspec.Struct, frozen=True):
    title: str
    tone: Tone
    language: str
    items: list[Item]
    link: str | None
    alerts: list[Alert]  # A plain webhook gets these too.


BEFORE_SECONDS = 1800.0
AFTER_SECONDS = 60.0  # Prometheus answers for up to five minutes ahead, so a link works at once too.
MAX_NAME = 600  # This counts percent-encoded bytes. WeCom allows 2,048 bytes for the whole message.


def reachable(url: str | None) -> str | None:
    """A phone cannot open a loopback address, so such a link is left out unless the user has chosen it."""
    return None if url is None or is_loopback(urlsplit(url).hostname or "") else url


class Links(NamedTuple):
    page: str | None  # This is the exporter's address.
    grafana: str | None = None

    def to(
        self, alerts: Sequence[Alert], span: tuple[float, float] | None = None, run_id: str = ""
    ) -> str | None:
        """`span` runs from the start of the run to the event. It and the id find the run, however late the link is opened."""
        runs = {quote(alert.labels.get("run", ""), safe="") for alert in alerts}
        run = runs.pop() if len(runs) == 1 and len(min(runs)) <= MAX_NAME else ""
        if self.grafana:
            board = "gpus" if all("gpu" in alert.labels for alert in alerts) else "overview"
            query = [f"var-run={run}"] if run else []
            if span:
                start, end = min(span[0], span[1] - BEFORE_SECONDS), span[1] + AFTER_SECONDS
                query += [f"from={start * 1000:.0f}", f"to={end * 1000:.0f}"]
            return (
                f"{self.grafana.rstrip('/')}/d/trainmon-{'run' if run else board}?{'&'.join(query)}".rstrip(
                    "?"
                )
            )
        route = f"#/run/{run}" + (f"?id={quote(run_id, safe='')}" if run_id else "") if run else ""
        return self.page and f"{self.page.rstrip('/')}/monitor{route}"
