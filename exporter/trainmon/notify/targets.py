"""The exporters in Prometheus's targets files, which the user edits while everything runs."""

import json
import logging
from functools import lru_cache
from pathlib import Path

import msgspec

from trainmon.model.errors import yaml_fault
from trainmon.model.lazy import yaml

log = logging.getLogger(__name__)

SUFFIXES = (".yml", ".yaml", ".json")


class _Group(msgspec.Struct):
    targets: list[str] | None = None


def targets_in(directory: Path) -> set[str]:
    found, faults = read_targets(directory)
    for fault in faults:
        _warn_once(fault)
    return found


def read_targets(directory: Path) -> tuple[set[str], list[str]]:
    """Return the targets, and why any file gives none. Prometheus refuses the same files."""
    found: set[str] = set()
    faults = []
    for path in sorted(each for each in directory.glob("*") if each.suffix.lower() in SUFFIXES):
        try:
            found.update(_targets_of(path))
        except yaml.YAMLError as error:
            faults.append(yaml_fault(path, error))
        except (OSError, ValueError) as error:
            faults.append(f"{path}: {error}")
    return found, faults


def _targets_of(path: Path) -> list[str]:
    if path.suffix not in SUFFIXES:
        raise ValueError(f"Prometheus reads it only if its name ends in {path.suffix.lower()}, in lower case")
    parse = json.loads if path.suffix == ".json" else yaml.safe_load  # YAML allows no tabs.
    groups = msgspec.convert(parse(path.read_bytes()) or [], list[_Group])
    return [target for group in groups for target in group.targets or ()]


@lru_cache(maxsize=100)
def _warn_once(fault: str) -> None:
    log.warning("a targets file is not used: %s", fault)
