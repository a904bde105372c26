"""The lines by which Hydra, Optuna and a loop over folds name a trial."""

import ast
import re
from contextlib import suppress
from typing import NamedTuple

from trainmon.model.run import TRIAL_BEST, TRIAL_VALUE, Setting
from trainmon.model.secrets import safe_settings

FAILED = "optuna/failed"  # A trial's settings have this, if Optuna says so.
_HYDRA = re.compile(r"\[HYDRA\]\s+#(\d{1,9}) : (.*)")
_HYDRAS_FAILURE = re.compile(r"Error executing job with overrides: \['(.*)'\]")
_OPTUNA = re.compile(
    r"Trial (?P<number>\d{1,9}) (?P<outcome>finished|failed|pruned)(?: with value: (?P<value>\S+))?"
    r"(?:.*?parameters: (?P<settings>\{.*\}))?(?:.*Best is trial \d+ with value: (?P<best>\S+)\.)?"
)
_LOOP = re.compile(r"(?i)(fold|trial|seed)\W*(\d+)|(\d+) *折")


class Report(NamedTuple):
    """Optuna prints this after a trial."""

    outcome: str
    settings: dict[str, Setting]
    values: dict[str, float]


def report_in(line: str) -> Report | None:
    if not (found := _OPTUNA.search(line)):
        return None
    settings, values = {}, {}
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        settings = dict(ast.literal_eval(found["settings"] or "{}"))
    with suppress(ValueError, TypeError):
        values = {TRIAL_VALUE: float(found["value"]), TRIAL_BEST: float(found["best"])}
    if found["outcome"] == "pruned":  # Optuna then prints no settings.
        settings = {"pruned": True}
    elif found["outcome"] == "failed":
        settings[FAILED] = True
    return Report(found["outcome"], safe_settings({"trial": int(found["number"])} | settings), values)


def failed_trial_in(output: str) -> dict[str, Setting] | None:
    """Return the settings of a trial that has failed. Hydra names it only once all have run."""
    found = _HYDRAS_FAILURE.search(output)
    return _overrides(found[1].replace("', '", " ")) if found else None


def _overrides(text: str) -> dict[str, Setting]:
    pairs = (word.lstrip("+~").partition("=") for word in text.split())
    return safe_settings({name: value for name, _, value in pairs if value})


def heading_in(line: str) -> dict[str, Setting]:
    """Return the settings of the trial that the line announces. A stage or a phase is no trial."""
    if found := _HYDRA.search(line):
        return {"trial": int(found[1])} | _overrides(found[2])
    found = _LOOP.search(line)
    return {(found[1] or "fold").lower(): int(found[2] or found[3])} if found else {}
