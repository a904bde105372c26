"""Where trackers keep their run files, and what their runs are called."""

import os
import re
from pathlib import PurePosixPath

from trainmon.model.logs import RunLocation
from trainmon.model.run import run_name

ROOTS = ("wandb", ".wandb", "swanlog")
RUN_FOLDER = re.compile(r"(?:offline-)?run-(?P<day>\d{8})_(?P<time>\d{6})-.+")
WANDB_FILE = r"run-.+\.wandb"
# Older releases write `backup.swanlab`. It is matched so that the user learns why it cannot be read.
SWANLAB_FILE = r"(?:run-.+|backup)\.swanlab"
RUN_FILE = re.compile(f"{WANDB_FILE}|{SWANLAB_FILE}")


def within_trackers(full: str, path: str, folders: set[str], files: set[str]) -> tuple[set[str], set[str]]:
    """Narrow a folder's listing to what leads to run files. A tracker keeps copies of other logs beside them."""
    name = os.path.basename(full)
    in_root = os.path.basename(os.path.dirname(full)) in ROOTS and path != "."
    if name not in ROOTS and not RUN_FOLDER.fullmatch(name):
        return folders, files
    run_files = {each for each in files if RUN_FILE.fullmatch(os.path.basename(each))}
    if name in ROOTS:
        names = {each: os.path.basename(each) for each in folders}
        return {each for each, own in names.items() if own in ROOTS or RUN_FOLDER.fullmatch(own)}, run_files
    return (set(), run_files) if run_files or in_root else (folders, files)


def run_id(file: PurePosixPath) -> str:
    return file.stem.removeprefix("run-") if file.stem != "backup" else file.parent.name.rpartition("-")[2]


def run_path_of(file: PurePosixPath) -> PurePosixPath:
    """A resume writes into a new folder, so a run's path is its ID beside those folders. No such path exists."""
    holder = file.parent.parent if RUN_FOLDER.fullmatch(file.parent.name) else file.parent
    return holder / f"run-{run_id(file)}"


def launch_order(file: PurePosixPath) -> int:
    """A folder's name has the time of its launch, which a copy keeps."""
    match = RUN_FOLDER.fullmatch(file.parent.name)
    return int(match["day"] + match["time"]) if match else 0


def project_folder(file: PurePosixPath) -> PurePosixPath:
    folder = run_path_of(file).parent
    while folder.name in ROOTS:
        folder = folder.parent
    return folder


def locate(source: str, root: PurePosixPath, file: PurePosixPath, name: str, label: str) -> RunLocation:
    """`file` is relative to `root`. Display names repeat, so the long name has the ID."""
    own_id, project = run_id(root / file), project_folder(file)
    # Hugging Face names a run after its output directory, which may be a whole path.
    shown = "/".join(part for part in name.split("/") if part.strip(". ")) or own_id
    unique = shown if shown == own_id else f"{shown}-{own_id}"
    return RunLocation(
        source=source,
        run=run_name(str(project / shown)),
        long_name=run_name(str(label / project / unique)),
        run_path=str(run_path_of(root / file)),
        dir=str(file.parent),
    )
