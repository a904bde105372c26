"""What colours mean. Green, orange and red only ever judge; they never tell two curves of a run apart."""

from collections.abc import Mapping

from grafana_foundation_sdk.models import dashboard as model

GOOD, WARNING, CRITICAL, NEUTRAL, PLAIN = "green", "orange", "red", "#808080", "text"
TRAIN, EVAL, BAND = "blue", "purple", "super-light-blue"

# A base colour, then each colour with the value at which it starts.
Levels = tuple[tuple[float | None, str], ...]
UNJUDGED: Levels = ((None, PLAIN),)
MEMORY: Levels = ((None, GOOD), (80, WARNING), (90, CRITICAL), (95, "dark-red"))
TEMPERATURE: Levels = ((None, GOOD), (80, WARNING), (85, CRITICAL))
UTILISATION: Levels = ((None, NEUTRAL), (1, "super-light-blue"), (50, "light-blue"), (80, "dark-blue"))
ANY_IS_WARNING: Levels = ((None, PLAIN), (1, WARNING))
ANY_IS_CRITICAL: Levels = ((None, PLAIN), (1, CRITICAL))

# From the mildest to the gravest.
STATES = {
    "finished": TRAIN,
    "ended": NEUTRAL,
    "running": GOOD,
    "paused": WARNING,
    "stalled": CRITICAL,
    "failed": "dark-red",
}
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
UP_WORDS = words({"0": ("down", CRITICAL), "1": ("up", GOOD)})
