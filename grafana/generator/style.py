"""What colours mean. Green, orange and red only ever judge; they never tell two curves of a run apart."""

from collections.abc import Mapping

from grafana_foundation_sdk.models import dashboard as model

from trainmon.detect.console.causes import DECLARATIONS
from trainmon.model.finding import KINDS

GOOD, WARNING, CRITICAL, NEUTRAL, PLAIN = "green", "orange", "red", "#808080", "text"
TRAIN, EVAL, BAND = "blue", "purple", "super-light-blue"

# A base colour, then each colour with the value at which it starts.
Levels = tuple[tuple[float | None, str], ...]
UNJUDGED: Levels = ((None, PLAIN),)
# What is unknown gets the base colour, so that is never green.
MEMORY: Levels = ((None, NEUTRAL), (0, GOOD), (80, WARNING), (90, CRITICAL), (95, "dark-red"))
TEMPERATURE: Levels = ((None, NEUTRAL), (0, GOOD), (80, WARNING), (85, CRITICAL))
UTILISATION: Levels = ((None, NEUTRAL), (1, "super-light-blue"), (50, "light-blue"), (80, "dark-blue"))
NONE_IS_GOOD: Levels = ((None, NEUTRAL), (0, GOOD), (1, CRITICAL))
ANY_IS_WARNING: Levels = ((None, PLAIN), (1, WARNING))
ANY_IS_CRITICAL: Levels = ((None, PLAIN), (1, CRITICAL))

# One for each index of a GPU. None of them judges.
GPU_COLOURS = ("#5794F2", "#B877D9", "#3ED0D8", "#E685B5", "#1F60C4", "#A68B6A", "#8F3BB8", "#C0D8FF")

# These go from the mildest to the gravest. A state says only whether the run lives, so none is green.
STATES = {
    "finished": TRAIN,
    "ended": NEUTRAL,
    "running": PLAIN,
    "paused": PLAIN,
    "stalled": CRITICAL,
    "failed": "dark-red",
}
GRAVITIES = {
    "finished": ("Finished", TRAIN),
    "ended": ("Ended", NEUTRAL),
    "well": ("Healthy", GOOD),
    "unseen": ("Running, no loss seen", NEUTRAL),
    "paused": ("Paused", NEUTRAL),
    "warning": ("Warning", WARNING),
    "critical": ("Critical", CRITICAL),
    "stalled": ("Stalled", CRITICAL),
    "failed": ("Failed", "dark-red"),
}
GRAVITY = {name: number for number, name in enumerate(GRAVITIES, 1)}
SEVERITIES = {"info": NEUTRAL, "warning": WARNING, "critical": CRITICAL}


def words(meanings: Mapping[str, tuple[str, str]]) -> model.ValueMap:
    """Shows each value as a text in a colour."""
    return model.ValueMap(
        options={value: model.ValueMappingResult(text, color) for value, (text, color) in meanings.items()}
    )


def numbered(colours: Mapping[str, str]) -> model.ValueMap:
    return words({str(number): each for number, each in enumerate(colours.items(), 1)})


STATE_WORDS = numbered(STATES)
SEVERITY_WORDS = numbered(SEVERITIES)
GRAVITY_WORDS = numbered(dict(GRAVITIES.values()))
# These are the values of the label `verdict`, which `promql.verdict` makes.
PROBLEMS = (
    {f"warning {kind}": (info.title.en, WARNING) for kind, info in KINDS.items()}
    | {f"critical {kind}": (info.title.en, CRITICAL) for kind, info in KINDS.items()}
    | {f"failed {cause}": (each.summary.en, "dark-red") for cause, each in DECLARATIONS.items()}
)
VERDICT_WORDS = words(GRAVITIES | PROBLEMS)
NOT_FINITE = words({"NaN": ("NaN", CRITICAL), "Infinity": ("Inf", CRITICAL), "-Infinity": ("-Inf", CRITICAL)})
INFINITE_IS_UNKNOWN = words({"Infinity": ("-", NEUTRAL)})  # A table would sort a blank before the best.
UP_WORDS = words({"0": ("down", CRITICAL), "1": ("up", GOOD)})
