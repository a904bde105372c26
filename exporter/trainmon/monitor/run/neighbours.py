"""Whether a console log that lies with a run's files is that job's. Other programs write there too."""

import re
from pathlib import PurePosixPath
from weakref import WeakKeyDictionary

from trainmon.model.logs import ConsoleText
from trainmon.monitor.run.file_log import COVERED_SECONDS, losses_in
from trainmon.monitor.run.fingerprint import Fingerprint
from trainmon.monitor.run.run import Run

PROOF = 3  # A log that shares so many values with a run is the run's, whatever it holds later.
_RANKS = re.compile(r"(?i)(?:rank|worker|node|gpu|proc)[a-z]*\W?_?\d")
# A job's output has one of the first words in its name, or none but the second.
_TRAINING = re.compile(r"(?i)train|finetun|sft|slurm|nohup|训练")
_PLAIN = re.compile(r"(?i)(?:logs?|std|out(?:put)?|err(?:or)?s?|console|job|run|main|exp|txt|[eot]|[\W\d_])*")


class Neighbours:
    """Follows the losses of each log that a run has been given for its place alone."""

    def __init__(self) -> None:
        self._logs: WeakKeyDictionary[Run, dict[str, Fingerprint | None]] = WeakKeyDictionary()

    def admits(self, run: Run, text: ConsoleText) -> bool:
        log, known = PurePosixPath(text.path), self._logs.setdefault(run, {})
        if text.anew and text.path in known:  # The job was launched again, and its losses may differ.
            known[text.path] = None
        if run.has_only(text.path):
            return True
        if text.points is None:
            return text.path in known or text.named or _is_named_for(run, log)
        if (fingerprint := known.setdefault(text.path, Fingerprint())) is None:
            return True
        fingerprint.unit = text.points.content.unit or "step"
        if losses := losses_in(text.points, run.options):
            fingerprint.add(losses)
        is_shown = run.files is not None and text.points.path in run.files.paths
        return is_shown or not is_stranger(run, log, fingerprint, text.points.modified)


def is_stranger(run: Run, log: PurePosixPath, losses: Fingerprint, modified: float) -> bool:
    """Whether a log with metrics is another job's: by its losses, or by its time."""
    likeness = run.fingerprint.compare(losses)
    if likeness.shared >= PROOF:
        return False
    is_earlier = modified < (run.lifecycle.began or 0) - COVERED_SECONDS
    is_later = run.files and modified > run.files.modified + COVERED_SECONDS and not _is_named_for(run, log)
    return is_earlier or bool(is_later) or (likeness.far and not _RANKS.search(log.name))


def _is_named_for(run: Run, log: PurePosixPath) -> bool:
    """A log with no metrics has only its name to show that its errors are the job's."""
    home = PurePosixPath(run.files.place.home if run.files else run.name)
    names = {home.name, home.stem, PurePosixPath(run.name).name}
    is_own = any(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", log.stem) for name in names)
    return is_own or bool(_TRAINING.search(log.stem) or _RANKS.search(log.name) or _PLAIN.fullmatch(log.stem))
