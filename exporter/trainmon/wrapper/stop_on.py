"""`--stop-on`: when a job that only burns money is to be ended."""

from collections.abc import Callable, Collection
from concurrent.futures import Future

from trainmon.model.finding import KINDS, Kind
from trainmon.model.push_protocol import PushResponse

STOPPABLE: tuple[Kind, ...] = tuple(kind for kind in KINDS if kind != "failure")
# As a warning, these concern only the evaluation, or are still far from doing harm.
ONLY_IF_CRITICAL = (
    "non_finite",
    "divergence",
    "collapse",
    "memory_growth",
    "disk_filling",
    "guard",
    "custom",
)


class StopOn:
    def __init__(self, kinds: Collection[Kind], announce: Callable[[Kind], Future[None]]) -> None:
        """`announce` is done once the finding's message has left."""
        self.kinds, self._announce = kinds, announce
        self._messages: dict[Kind, Future[None]] = {}

    def reason(self, receipt: PushResponse, *, hangs_for_good: Callable[[], bool]) -> Kind | None:
        """A finding that clears while its message is on the way ends nothing."""
        standing = [
            kind
            for kind, severity in receipt.findings.items()
            if kind in self.kinds and (severity == "critical" or kind not in ONLY_IF_CRITICAL)
        ]
        for kind in self._messages.keys() - standing:
            self._messages[kind].cancel()
        self._messages = {kind: self._messages.get(kind) or self._announce(kind) for kind in standing}
        told = (kind for kind, message in self._messages.items() if message.done())
        # Killing takes more evidence of a hang than alerting does.
        return next((kind for kind in told if kind != "stall" or hangs_for_good()), None)
