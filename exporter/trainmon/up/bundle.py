"""The bundle's configuration, written for compose and copied here with this host's addresses and paths."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from trainmon.model.errors import yaml_fault
from trainmon.model.translations import translated
from trainmon.up.supervisor import LaunchError

PARTS = ("prometheus", "alertmanager", "grafana")
ONLY_FOR_COMPOSE = "grafana/provisioning/datasources/demo.yml"
PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the bundle inside the package. In a checkout it lies at the root, where users edit it.
BUNDLE = PACKAGE / "bundle" if (PACKAGE / "bundle").is_dir() else PACKAGE.parents[1]


def copy_bundle(target: Path, replacements: Mapping[str, str]) -> None:
    """Make a fresh copy, so that nothing of an earlier version lingers in it."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(mode=0o700)  # It may hold a webhook's secret address.
    # Match whole words only: `dcgm-exporter:9400` is someone else's address.
    pattern = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, replacements))})(?!\w)")
    for part in PARTS:
        for source in set(filter(Path.is_file, (BUNDLE / part).rglob("*"))) - {BUNDLE / ONLY_FOR_COMPOSE}:
            copy = target / source.relative_to(BUNDLE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.suffix in (".yml", ".yaml", ".ini"):
                copy.write_text(pattern.sub(lambda old: replacements[old[0]], _read(source)), "utf-8")
            else:
                shutil.copyfile(source, copy)


def _read(source: Path) -> str:
    try:
        return source.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise LaunchError(
            f"{source} is not UTF-8 text; save it as UTF-8", f"{source} 不是 UTF-8 文本；请另存为 UTF-8"
        ) from None


@contextmanager
def editing(copy: Path) -> Iterator[Any]:
    """Yield the content of a copied YAML file, and write it back afterwards."""
    original = BUNDLE / copy.parent.name / copy.name
    try:
        content = yaml.safe_load(copy.read_bytes())
    except yaml.YAMLError as error:
        raise LaunchError(*translated(yaml_fault(original, error))) from None
    if not isinstance(content, dict):
        raise LaunchError(*translated(yaml_fault(original)))
    yield content
    copy.write_bytes(yaml.safe_dump(content, sort_keys=False, allow_unicode=True, encoding="utf-8"))
