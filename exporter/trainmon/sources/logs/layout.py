"""The known layouts in which several directories are one job."""

import re
import socket
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

from trainmon.model.host import ProcessRef
from trainmon.model.run import Plan
from trainmon.sources.logs.formats import TABLE, format_of
from trainmon.sources.logs.tree import CHECKPOINT

HF_LAUNCH = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.+")
# PyTorch's own default directory is named like Hugging Face's, but each of those is a job of its own.
HF_FIRST_TAGS = ("args/text_summary", "train/loss", "eval/loss")
KERAS_SIDES = {"train": "validation", "validation": "train"}
# These are also names for jobs, so they count only if one process writes both sides.
OTHER_SIDES = ("val", "valid", "eval", "test")
MMENGINE_FOLDER = "vis_data"  # Its console log lies one level up.
KERAS_TABLE = re.compile(r".*(log|history)\.csv")
EVENT_FILE = re.compile(r"tfevents\.\d+\.(?P<writer>.+?)(?:(?<=\d)\.\d+(?:\.v2)?)?$")
WRITTEN_BY = re.compile(r"tfevents\.(?P<time>\d{1,12})\.(?P<host>.+)\.(?P<pid>[1-9]\d{0,6})\.\d+")


class Layout(NamedTuple):
    run_path: PurePosixPath
    tag_prefix: str = ""
    tag_suffix: str = ""


def likely_run_path(folder: PurePosixPath) -> PurePosixPath:
    """Return the job's directory as far as the path alone tells."""
    if folder.name in KERAS_SIDES or CHECKPOINT.fullmatch(folder.name):
        return folder.parent
    if folder.parent.name == "runs" and HF_LAUNCH.fullmatch(folder.name):
        return folder.parent.parent
    return folder


def layout_of(
    file: PurePosixPath, first_tag: str, plan: Plan | None, logs_in: Callable[[PurePosixPath], Iterable[str]]
) -> Layout:
    """`logs_in` gives the names of the log files in a directory."""
    folder = file.parent
    if not folder.name:
        return Layout(folder)
    if CHECKPOINT.fullmatch(folder.name) or folder.name == MMENGINE_FOLDER:
        return Layout(folder.parent)
    if format_of(file.name) is TABLE:
        return Layout(folder)  # Ultralytics calls its first run `train`.
    settings = plan.config if plan else {}
    if folder.name == "runs" and settings.get("logging_dir") == f"{settings.get('output_dir')}/runs":
        return Layout(folder.parent)  # ms-swift keeps its event files there, beside its checkpoints.
    if sub_writer := first_tag and _sub_writer(file, first_tag, logs_in):
        return sub_writer
    if folder.name in KERAS_SIDES and folder.parent.name == "logs":
        above = folder.parents[1]  # Keras's two callbacks are often given `log.csv` and `logs/`.
        if any(map(KERAS_TABLE.fullmatch, logs_in(above))):
            return Layout(above, tag_prefix=folder.name + "/")
    if _has_other_side(file, logs_in):
        return Layout(folder.parent, tag_prefix=folder.name + "/")
    if folder.name in KERAS_SIDES:
        if "/" not in first_tag or any(logs_in(folder.with_name(KERAS_SIDES[folder.name]))):
            return Layout(folder.parent, tag_prefix=folder.name + "/")
    elif first_tag in HF_FIRST_TAGS:
        return Layout(likely_run_path(folder))
    return Layout(folder)


def _has_other_side(file: PurePosixPath, logs_in: Callable[[PurePosixPath], Iterable[str]]) -> bool:
    """Whether one process writes to `train/` and to a directory such as `val/`, and this is one of the two."""
    folder = file.parent
    others = OTHER_SIDES if folder.name == "train" else ("train",) if folder.name in OTHER_SIDES else ()
    names = (name for other in others for name in logs_in(folder.with_name(other)))
    return bool(EVENT_FILE.search(file.name)) and _writer(file.name) in map(_writer, names)


def _sub_writer(
    file: PurePosixPath, tag: str, logs_in: Callable[[PurePosixPath], Iterable[str]]
) -> Layout | None:
    """`add_scalars` and `add_hparams` open further files below their own writer's directory."""
    folder = file.parent
    stem = tag.replace("/", "_") + "_"
    depth = len(PurePosixPath(tag).parts)
    if tag.startswith("_hparams_/"):
        found = Layout(folder.parent)
    elif folder.name.startswith(stem):  # PyTorch writes to <tag>_<key>/.
        found = Layout(folder.parent, tag_suffix="/" + folder.name.removeprefix(stem))
    elif "/".join(folder.parts[-1 - depth : -1]) == tag:  # tensorboardX writes to <tag>/<key>/.
        found = Layout(folder.parents[depth], tag_suffix="/" + folder.name)
    else:
        return None
    return found if _writer(file.name) in map(_writer, logs_in(found.run_path)) else None


@lru_cache(maxsize=512)
def local_writer(name: str) -> ProcessRef | None:
    match = WRITTEN_BY.search(name)
    if match and match["host"] == socket.gethostname():
        return ProcessRef(int(match["pid"]), alive_at=int(match["time"]))
    return None


def _writer(name: str) -> str:
    """Return the host and, where the name has it, the process."""
    match = EVENT_FILE.search(name)
    return match["writer"] if match else name
