"""Finding which known error a failure is."""

from functools import cache

from trainmon.detect.console.known import (
    cluster,
    distributed,
    hub,
    install,
    models,
    python,
    rl,
    runtime,
    tensors,
)
from trainmon.detect.console.known.entry import Known
from trainmon.detect.console.patterns import compiled, phrases, squeeze, zeroed
from trainmon.model.diagnosis import Cause

# The first row that matches wins, so the general tables come last, as do the general rows in each.
_TABLES = (rl, cluster, distributed, hub, models, runtime, tensors, install, python)
KNOWN_ERRORS: dict[str, Known] = {known.key: known for table in _TABLES for known in table.ERRORS}
# Any row may explain these. A sharper cause, such as `cuda_oom`, takes only the rows that name it.
_BROAD_CAUSES = ("python_exception", "missing_file", "driver_mismatch", "checkpoint_corrupt")


def find_known_error(cause: Cause, message: str, around: str) -> Known | None:
    message, around = squeeze(message), squeeze(around)
    for known in KNOWN_ERRORS.values():
        applies = cause in _BROAD_CAUSES or cause in (known.cause, known.corrects)
        if applies and occurs(known.signature, message) and (not known.near or occurs(known.near, around)):
            return known
    return None


def occurs(declared: str, squeezed: str) -> bool:
    """The literal is looked for first, so that few expressions are ever compiled."""
    shape = zeroed(squeezed)
    return any(literal in shape and compiled(regex).search(squeezed) for regex, literal in _phrases(declared))


@cache
def _phrases(declared: str) -> tuple[tuple[str, str], ...]:
    return tuple(phrases(declared))
