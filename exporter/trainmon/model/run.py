"""What is known about a run beside its points."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

State = Literal["running", "paused", "stalled", "finished", "failed", "ended"]
STATES: tuple[State, ...] = get_args(State)
Outcome = Literal["finished", "failed", "ended"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
Health = Literal["ok", "warning", "critical"]
HEALTH_LEVELS: tuple[Health, ...] = get_args(Health)
StopSignal = Literal["SIGINT", "SIGTERM"]
Mode = Literal["min", "max"]
StepUnit = Literal["step", "epoch", "line"]  # Where a log prints no counter, its lines are counted.

Setting = str | int | float | bool | None

_PASSING = re.compile(
    r"(?i)^(?!.*\.py$).*(?<![a-z])(?:out(?:put)?|dir|(?<!model_)name|id|seed|port|(?<!lora_)rank|resume|lr|learning_rate|project|tags?)(?![a-z])"
)

# A setting of such a name says where the job saves.
OUTPUT_KEY = re.compile(
    r"(?:.*\.)?(?:out(?:put)?|(?:out(?:put)?|save|ckpt|checkpoint|work|exp)_?(?:dir|path|folder))"
)
GIT_COMMIT = "git commit"  # This is its key in a launch's setup.
LOGGED_RATE = "highest_logged_lr"  # A schedule may keep this a little under the learning rate that was set.
MAX_NAME_LENGTH = 512
MAX_RUN_TAGS = 32
MAX_RUN_TAG_LENGTH = 100

# Optuna prints these after each trial: its value, and the best so far.
TRIAL_TAGS = TRIAL_VALUE, TRIAL_BEST = "optuna/objective", "optuna/best_objective"


@dataclass(frozen=True)
class Plan:
    """What a run set out to do."""

    total_steps: int | None = None
    total_epochs: float | None = None
    global_batch: int | None = None  # This counts the samples in one step, over all ranks.
    config: dict[str, Setting] = field(default_factory=dict)
    score: str = ""  # This tag is its headline metric.
    mode: Mode | None = None
    # These settings lie beside its log, or name its trial.
    saved: dict[str, Setting] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    path: str
    step: int | None = None
    time: float | None = None  # It was saved then.


def run_name(text: str) -> str:
    """Return a name that works in Grafana's variables, which let `"`, backticks and line breaks through unescaped."""
    printable = text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)
    return printable.replace('"', "'").replace("`", "'").strip()[:MAX_NAME_LENGTH]


def is_passing(setting: str) -> bool:
    """Whether a setting differs between launches and has no bearing on their speed."""
    return bool(_PASSING.search(setting))


def base_name(name: str) -> str:
    """Return the name that a run had before it was set aside: `sft` for `sft~2`."""
    return re.sub(r"~\d+$", "", name)


KEY_SETTINGS = {
    "model": ("model", "model_name", "model_name_or_path", "_name_or_path", "arch"),
    "batch_size": ("batch_size", "per_device_train_batch_size", "micro_batch_size", "train_batch_size"),
    "accumulation": ("gradient_accumulation_steps", "accumulate_grad_batches", "accumulation", "grad_accum"),
    "learning_rate": ("learning_rate", "lr"),
    "optimizer": ("optimizer", "optim"),
}
MAX_LABEL_LENGTH = 100


def key_settings(config: Mapping[str, Setting]) -> dict[str, str]:
    found = {}
    for label, names in KEY_SETTINGS.items():
        value = next((config[name] for name in names if config.get(name) not in (None, "")), None)
        if value is not None:
            found[label] = str(value)[-MAX_LABEL_LENGTH:]
    return found
