"""What a table's columns are, by their names."""

import re
from collections.abc import Iterable
from functools import lru_cache

from trainmon.model.tags import candidate

Row = dict[str, float | str]  # An empty cell is left out.

COMMENTS = ("#", "//", "```")
# The first that a table has gives its step. Plurals such as `epochs` are settings.
STEPS = (
    "global step",
    "step",
    "iteration",
    "iter",
    "num updates",
    "time total timesteps",
    "total timesteps",
    "步数",
    "迭代次数",
    "迭代",
)
BATCHES = ("batch", "batch idx", "批次")  # With no epoch beside it, this may be the batch size.
EPOCHS = ("epoch", "轮次", "轮数")
SIDES = ("phase", "split", "mode", "stage")
JOBS = (
    "run",
    "run id",
    "run name",
    "trial",
    "trial id",
    "experiment",
    "model",
    "model name",
    "config",
    "seed",
)


class NotALogError(OSError):
    """The file is something else, such as a data set, or has yet to show that it is a log.

    It is an OSError, so that whoever passes over a file that cannot be read passes over this one too.
    """


class UnreadableTableError(NotALogError):
    """It may well be a log, so its owner should be told."""


def find(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the column that has the earliest of these names."""
    by_name = {_plain(column): column for column in reversed(list(columns))}
    return next((by_name[name] for name in names if name in by_name), None)


def counter_of(columns: Iterable[str]) -> str | None:
    columns = list(columns)
    epoch = find(columns, EPOCHS)
    return find(columns, STEPS) or (epoch and find(columns, BATCHES)) or epoch


@lru_cache(maxsize=4096)
def loss_role(column: str) -> str | None:
    found = candidate(column) if len(column) < 200 else None
    return found.role if found and found.role in ("loss", "eval_loss") else None


def is_header(columns: list[str]) -> bool:
    return counter_of(columns) is not None and any(map(loss_role, columns))


def check_header(columns: list[str]) -> None:
    lacks = []
    if counter_of(columns) is None:
        lacks.append("no step, iteration or epoch column")
    if not any(map(loss_role, columns)):
        lacks.append("no loss column")
    if find(columns, ["profit", "pnl", "price"]):
        raise NotALogError("it has a profit or a price, so its loss is not a model's")
    if lacks:
        raise NotALogError(f"the table has {' and '.join(lacks)} among: {', '.join(columns)[:200]}")


def _plain(column: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()
    return re.sub(r"^(trainer|training|train|current) ", "", re.sub(r"[\W_]+", " ", name).strip())
