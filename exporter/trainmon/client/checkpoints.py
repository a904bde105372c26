"""A job's newest checkpoint, in the directories that are known to be its own."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from trainmon.model.run import Checkpoint

MAX_ENTRIES, MAX_DEPTH = 2000, 3  # The search must stay short, whatever else lies there.
FOLDER = re.compile(r"(?:checkpoint|global_step|step|iter)[-_]?(\d{1,15})")
# Predictions and caches are saved as `.pt` too.
FILE = re.compile(
    r"(?i).*\.(?:ckpt|pth|pth\.tar|pdparams|keras)|.*(?:model|ckpt|checkpoint|weights|last|latest|epoch|step|iter).*\.pt"
)
STEP = re.compile(r"(?:step|iter)[-_=]?(\d{1,15})")
TRAINER_STATE = "trainer_state.json"


def newest_checkpoint(directories: Iterable[str], since: float) -> Checkpoint | None:
    """One from before `since` counts only if its name has a step, by which it can be told from another job's."""
    found = [each for each in _checkpoints(directories) if each.step is not None or (each.time or 0) >= since]
    # A Trainer writes its state last, so a folder that lacks it was cut short.
    whole = [each for each in found if os.path.exists(os.path.join(each.path, TRAINER_STATE))]
    return max(whole or found, key=lambda each: each.time or 0, default=None)


def _checkpoints(directories: Iterable[str]) -> Iterator[Checkpoint]:
    waiting, room = deque((each, 1) for each in dict.fromkeys(directories)), MAX_ENTRIES
    while waiting and room:
        directory, depth = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in islice(entries, room):
                room, is_folder = room - 1, entry.is_dir(follow_symlinks=False)
                if (FOLDER if is_folder else FILE).fullmatch(entry.name):
                    if not is_folder or os.listdir(entry):
                        yield Checkpoint(entry.path, _step_of(entry), entry.stat().st_mtime)
                elif (
                    is_folder
                    and depth < MAX_DEPTH
                    and entry.name.lower().startswith(("checkpoint", "ckpt", "weights"))
                ):
                    waiting.append((entry.path, depth + 1))


def _step_of(entry: os.DirEntry[str]) -> int | None:
    """The 3 of `checkpoint-3` may count epochs, unless a Trainer has saved it."""
    is_trainers = os.path.exists(os.path.join(entry, TRAINER_STATE))
    found = (FOLDER if is_trainers else STEP).search(entry.name)
    return int(found[1]) if found else None
