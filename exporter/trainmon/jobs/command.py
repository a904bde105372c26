"""A run's default name and settings, from its command line."""

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from trainmon.client import identity
from trainmon.client.identity import default_name, options_of
from trainmon.model.lazy import yaml
from trainmon.model.run import Setting
from trainmon.model.secrets import safe_settings

CONFIG_BYTES = 2**20


def name_of(command: Sequence[str], directory: str = "", variables: Mapping[str, str] = os.environ) -> str:
    """Return the same name for the same command in the same place, so that a retry is an attempt of its run."""
    scripts = (
        index
        for ending in (".py", (".sh", ".yaml", ".yml"))
        for index, word in enumerate(command)
        if word.endswith(ending)
    )
    index = next(scripts, 0)
    script = (
        Path(command[index]).stem if index else Path(command[0]).name.removesuffix(".py").removesuffix(".sh")
    )
    launch = [directory or os.getcwd(), command, variables.get("CUDA_VISIBLE_DEVICES")]
    return default_name(script, command[index + 1 :] if identity.shares_arguments() else (), launch)


def settings_of(command: Sequence[str], directory: str = "") -> dict[str, Setting]:
    """Read `--batch-size 32`, `batch_size=32`, and the keys of a YAML file that it names."""
    found: dict[str, object] = {}
    for word in command[1:]:
        if word.endswith((".yaml", ".yml")):
            found |= _yaml_settings(os.path.join(directory, word))
    for word, following in pairwise([*command[1:], "--"]):
        if re.fullmatch(r"--[a-z][\w-]*", word) and following.startswith("--"):
            found[word[2:].replace("-", "_")] = True
    for key, value in options_of(command[1:]):
        found[key] = int(value) if value.isdecimal() and len(value) < 19 else value
    return safe_settings({"command": shlex.join(command), **found})


def _yaml_settings(path: str) -> dict[str, object]:
    # A bad file is the job's to refuse.
    with contextlib.suppress(OSError, yaml.YAMLError, ValueError, RecursionError):
        if os.path.isfile(path) and os.path.getsize(path) < CONFIG_BYTES:
            content = yaml.safe_load(Path(path).read_bytes())
            if isinstance(content, dict):
                return {str(key): value for key, value in content.items() if not isinstance(value, list)}
    return {}
