"""Two jobs that write into one log directory."""

from trainmon.detect.detector import Detector
from trainmon.model.finding import Finding, Localized


class SharedLogdir(Detector):
    kind = "shared_logdir"

    def __init__(self, timeout: float) -> None:
        """The finding passes once one writer has been alone for `timeout` seconds."""
        self._timeout = timeout
        self._alone_since: float | None = None
        self._time = 0.0

    @property
    def ready(self) -> bool:
        return self._alone_since is not None and self._time - self._alone_since > self._timeout

    def add(self, overlapping: tuple[str, str] | None, step: int | None, time: float) -> None:
        """`overlapping` names two files, if both are being written."""
        self._time = time
        if overlapping or self._alone_since is None:
            self._alone_since = time
        if overlapping:
            self.finding = self.finding or _finding(*overlapping, step)
        elif self.ready:
            self.finding = None


def _finding(shown: str, other: str, step: int | None) -> Finding:
    message = Localized(
        f"Two writers log the same tags into one directory at once: {shown} and {other}. "
        "The metrics follow one of them at a time.",
        f"两个进程同时向同一目录写入同名的指标：{shown} 和 {other}。曲线每次只跟随其中一个。",
    )
    advice = Localized(
        "Give each job a log directory of its own. If these are ranks of one job, write from rank 0 only.",
        "为每个任务使用单独的日志目录；若它们是同一任务的不同 rank，请只让 rank 0 写日志。",
    )
    return Finding("shared_logdir", "warning", step, message, (advice,))
