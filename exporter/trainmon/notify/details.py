"""What an exporter's JSON API knows beyond an alert's labels."""

import asyncio
import ipaddress
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from trainmon.model.address import Address
from trainmon.model.run import base_name
from trainmon.model.run_status import CardStatus, FindingStatus, RunStatus
from trainmon.model.runbooks import EVENT_SECONDS, FOR_END, FOR_KIND
from trainmon.notify.alert import Alert
from trainmon.notify.asking import FAULTS, Asker
from trainmon.notify.conditions import SENT_DIRECTLY
from trainmon.notify.targets import targets_in

log = logging.getLogger(__name__)

KIND_OF = {name: kind for kind, name in FOR_KIND.items()}
OF_FAULTS = ("GpuSeriousXid", "GpuNeedsRecovery", "GpuLost", "GpuMemoryErrors")


class ExporterInfo(msgspec.Struct):
    host: str
    sends_directly: bool
    runs: list[RunStatus] = []
    cards: list[CardStatus] = []


class RunDetails(NamedTuple):
    """What an exporter says of itself, and of the run that an alert names, if it names one."""

    host: str
    sends_directly: bool = False
    run: RunStatus | None = None
    told_until: float = 0.0  # The trainer's own messages up to this time have been sent.
    cards: Sequence[CardStatus] = ()
    covered: frozenset[str] = frozenset()  # Another sender tells the chats that have these keys.

    @property
    def findings(self) -> list[FindingStatus]:
        return self.run.findings if self.run else []

    def behind(self, alert: Alert) -> FindingStatus | None:
        """Return the latest finding of the alert's kind. A node that has yet to notice may hold only an earlier one."""
        wanted = KIND_OF.get(alert.name), alert.get("severity")
        found = next((each for each in reversed(self.findings) if (each.kind, each.severity) == wanted), None)
        return found if found and (found.active or found.time > alert.began - EVENT_SECONDS) else None

    def card_of(self, alert: Alert) -> CardStatus | None:
        return next((each for each in self.cards if str(each.index) == alert.labels.get("gpu")), None)

    def failed_card(self, alert: Alert) -> CardStatus | None:
        """Return the card whose fault has raised the alert, about itself or about a run."""
        if not alert.firing:
            return None
        if self.run and KIND_OF.get(alert.name) in ("failure", "stall"):
            launch = self.run.launch
            return next(
                (card for card in self.cards if any(each.launch == launch for each in card.hit)), None
            )
        if alert.name in OF_FAULTS and (card := self.card_of(alert)) and (fault := card.fault):
            return card if fault.state == "down" or alert.began < fault.last + EVENT_SECONDS else None
        return None

    def is_sent_directly(self, alert: Alert) -> bool:
        """An exporter tells of a card that has failed, but not of one that is only silent."""
        return self.sends_directly and (alert.name in SENT_DIRECTLY or bool(self.failed_card(alert)))

    def is_of_predecessor(self, alert: Alert) -> bool:
        """Whether the alert is about the run that had this name before. It comes again under that run's new name."""
        if not (self.run and self.run.previous and alert.firing and self.run.name == alert.get("run")):
            return False
        if alert.name in FOR_END.values():
            began, ended = self.run.began or 0, self.run.ended or math.inf
            return began > alert.event_time - 1 and ended > alert.event_time + 1
        return self.behind(alert) is None

    def has_seen(self, alert: Alert) -> bool:
        """Whether this node has had as many episodes as the alert counts."""
        count = sum(each.kind == KIND_OF.get(alert.name) for each in self.findings)
        return count >= (alert.number("episode") or math.inf)


def exporter_choice(text: str) -> Address:
    """Parse `HOST:PORT`, where the host may be a network such as 10.0.0.0/24."""
    choice = Address.parse(text)
    if "/" in choice.host:
        ipaddress.ip_network(choice.host, strict=False)
    return choice


class Exporters:
    """An alert names its exporter, but only a configured one is asked: the request carries the token."""

    def __init__(self, choices: Sequence[Address], token: str | None, targets: Path | None = None) -> None:
        self._choices, self._targets = choices, targets
        self._asker = Asker(token)

    def find(self, instance: str) -> Address | None:
        with suppress(ValueError):
            address = Address.parse(instance)
            covered = any(_covers(choice, address) for choice in self._choices)
            if covered or (self._targets and instance in targets_in(self._targets)):
                return address
        return None

    def listed(self) -> list[str]:
        """Return those that are named one by one. A network does not say who is in it."""
        named = {str(choice) for choice in self._choices if "/" not in choice.host}
        return sorted(named | (targets_in(self._targets) if self._targets else set()))

    async def live_runs(self) -> list[RunStatus]:
        """An exporter that sends by itself also sends its own digest."""
        addresses = filter(None, map(self.find, self.listed()))
        found = await asyncio.gather(
            *(self._asker.ask(f"http://{each}/api/runs", ExporterInfo) for each in addresses)
        )
        return [run for each in found if each and not each.sends_directly for run in each.runs]

    async def ask(self, instance: str, run: str) -> RunDetails | None:
        if (address := self.find(instance)) is None:
            return None
        path, query = ("run", {"name": run}) if run else ("runs", {})
        try:
            status, body = await self._asker.get(f"http://{address}/api/{path}", **query)
            if status == 200:
                info = msgspec.json.decode(body, type=ExporterInfo)
                found = msgspec.json.decode(body, type=RunStatus) if run else None
                return RunDetails(info.host, info.sends_directly, found, cards=info.cards)
            # The run may have been joined with its resume since.
            if status == 404 and base_name(run) != run:
                return await self.ask(instance, base_name(run))
            fault = "it wants its TRAINMON_TOKEN" if status == 401 else f"HTTP {status}"
        except FAULTS as error:
            fault = type(error).__name__
        log.warning("%s gave no details (%s), so the message has only the alert's own", address, fault)
        return None


def _covers(choice: Address, address: Address) -> bool:
    if "/" not in choice.host:
        return choice == address
    with suppress(ValueError):
        network = ipaddress.ip_network(choice.host, strict=False)
        return choice.port == address.port and ipaddress.ip_address(address.host) in network
    return False
