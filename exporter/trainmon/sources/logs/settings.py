"""The settings files that lie beside logs. They are parsed, and never executed."""

import ast
import os
from functools import cache
from pathlib import Path
from typing import Any

from trainmon.model.lazy import yaml

MAX_BYTES = 2**18
HYDRA_DEPTH = 3  # Lightning writes into `lightning_logs/version_0` below it.
Settings = dict[str, object]


class SettingsFile:
    def __init__(self, *paths: Path) -> None:
        """The first of the paths that exists is read."""
        self._paths = paths
        self.values: Settings = {}
        self.modified: float | None = None

    def refresh(self) -> bool:
        """Return whether it has changed, as it does at a resume."""
        try:
            path = next((each for each in self._paths if each.is_file()), None)
            if (
                path is None
                or (status := path.stat()).st_mtime == self.modified
                or status.st_size > MAX_BYTES
            ):
                return False
            self.modified, text = status.st_mtime, path.read_text("utf-8-sig", "replace")
            self.values = _assignments(text) if path.suffix == ".py" else _yaml(text)
        except (OSError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError, yaml.YAMLError):
            return False  # The curve is worth having without its settings.
        return True


def arguments_of(table: Path) -> SettingsFile:
    """Find a table's settings: `args_b.yaml` for `summary_b.csv`, or YOLOv5's `opt.yaml`."""
    stem = table.stem
    ending = stem[len("summary") :] if stem.startswith(("summary", "results")) else ""
    return SettingsFile(table.with_name(f"args{ending}.yaml"), table.with_name(f"opt{ending}.yaml"))


def settings_beside(log: Path) -> list[SettingsFile]:
    """Lightning keeps them beside its logs, whatever the logger. Hydra keeps them in each trial's directory."""
    hydras = (folder / ".hydra/config.yaml" for folder in log.parents[:HYDRA_DEPTH])
    return [
        *map(SettingsFile, [*filter(os.path.isfile, hydras)][:1]),
        SettingsFile(log.with_name("hparams.yaml")),
    ]


def _yaml(text: str) -> Settings:
    loaded = yaml.load(text, _loader())
    return {str(key): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}


@cache
def _loader() -> Any:
    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: Any, index: Any) -> Any:
            """An alias of a list or a mapping is left out, since such aliases can make a small file a huge one."""
            is_alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
            is_left_out = is_alias and not isinstance(node, yaml.ScalarNode)
            return yaml.ScalarNode("tag:yaml.org,2002:null", "") if is_left_out else node

        def construct_python(self, _: str, node: Any) -> object:
            """Lightning writes objects with Python's tags. Only their plain contents are taken."""
            if isinstance(node, yaml.MappingNode):
                return self.construct_mapping(node, deep=True)
            return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else None

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", Loader.construct_python)
    return Loader


def _assignments(text: str) -> Settings:
    return {
        target.id: _literal(node.value)
        for node in ast.parse(text).body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }


def _literal(node: ast.expr) -> object:
    """Return None for what only running it would tell."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
        return {each.arg: _literal(each.value) for each in node.keywords if each.arg}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
