"""Something noticed in a run."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Kind = Literal[
    "spike",
    "divergence",
    "non_finite",
    "collapse",
    "plateau",
    "overfitting",
    "gradient_explosion",
    "gradient_vanishing",
    "stall",
    "slowdown",
    "memory_growth",
    "disk_filling",
    "shared_logdir",
    "guard",
    "failure",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
Severity = Literal["warning", "critical"]


class Localized(NamedTuple):
    """Words for a person, in both languages."""

    en: str
    zh: str


def join(*texts: Localized | None) -> Localized:
    """Sentences in a row."""
    return Localized(" ".join(text.en for text in texts if text), "".join(text.zh for text in texts if text))


@dataclass(frozen=True)
class Finding:
    """Opens an episode of its kind, or updates the one that is open."""

    kind: Kind
    severity: Severity
    step: int | None  # the onset
    message: Localized
    advice: tuple[Localized, ...] = ()
    evidence: str = ""  # a line of the job's own output, or its stacks
    action: Localized | None = None  # what was done about it automatically


@dataclass(frozen=True)
class Cleared:
    """Closes the open episode of a kind."""

    kind: Kind


Change = Finding | Cleared
