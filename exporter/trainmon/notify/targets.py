"""The exporters in Prometheus's targets files, which the user edits while everything runs."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec
import yaml


class _Group(msgspec.Struct):
    targets: list[str] | None = None


def targets_in(directory: Path) -> set[str]:
    found: set[str] = set()
    for path in (path for suffix in ("yml", "yaml", "json") for path in directory.glob(f"*.{suffix}")):
        parse = json.loads if path.suffix == ".json" else yaml.safe_load  # YAML allows no tabs.
        # Prometheus itself reports a bad file.
        with suppress(OSError, ValueError, yaml.YAMLError, msgspec.ValidationError):
            groups = msgspec.convert(parse(path.read_bytes()) or [], list[_Group])
            found.update(target for group in groups for target in group.targets or ())
    return found
