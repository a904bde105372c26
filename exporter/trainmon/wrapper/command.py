"""What a training command's own words tell."""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from trainmon.model.run import Setting
from trainmon.model.secrets import safe_settings

CONFIG_BYTES = 2**20
OPTION = re.compile(r"(?:--)?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def default_name(command: Sequence[str]) -> str:
    """The same for the same command in the same place, so that a relaunch is an attempt of the same run."""
    files = (Path(word).stem for word in command if word.endswith((".py", ".sh", ".yaml", ".yml")))
    scripts = (Path(word).stem for word in command if word.endswith(".py"))
    launch = ascii([os.getcwd(), command, os.environ.get("CUDA_VISIBLE_DEVICES")])
    mark = os.environ.get("SLURM_JOB_ID") or hashlib.sha256(launch.encode()).hexdigest()[:6]
    return f"{next(scripts, None) or next(files, None) or Path(command[0]).name}-{mark}"


def settings_of(command: Sequence[str]) -> dict[str, Setting]:
    """`--batch-size 32`, `batch_size=32`, and the keys of a YAML file that it names."""
    found: dict[str, object] = {}
    for word in command[1:]:
        if word.endswith((".yaml", ".yml")):
            found |= _yaml_settings(word)
    for word, following in zip(command[1:], [*command[2:], "--"], strict=False):
        if option := OPTION.fullmatch(word):
            value = option[2] or (
                following if word.startswith("--") and not following.startswith("-") else None
            )
            if value is not None:
                found[option[1].replace("-", "_")] = (
                    int(value) if value.isdecimal() and len(value) < 19 else value
                )
    return safe_settings({"command": shlex.join(command), **found})


def _yaml_settings(path: str) -> dict[str, object]:
    with contextlib.suppress(
        OSError, yaml.YAMLError, ValueError, RecursionError
    ):  # it is the job's to refuse
        if os.path.isfile(path) and os.path.getsize(path) < CONFIG_BYTES:
            content = yaml.safe_load(Path(path).read_bytes())
            if isinstance(content, dict):
                return {str(key): value for key, value in content.items() if not isinstance(value, list)}
    return {}
