"""The settings files that lie beside tables. They are parsed, and never executed."""

import ast
from pathlib import Path

from trainmon.model.lazy import yaml

MAX_BYTES = 2**18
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
    """Who renames `summary.csv` to `summary_b.csv` renames `args.yaml` alike. YOLOv5 has `opt.yaml`."""
    stem = table.stem
    ending = stem[len("summary") :] if stem.startswith(("summary", "results")) else ""
    return SettingsFile(table.with_name(f"args{ending}.yaml"), table.with_name(f"opt{ending}.yaml"))


def _yaml(text: str) -> Settings:
    """Nested values are left out, since aliases can make a small file a huge one."""
    loaded = yaml.safe_load(text)
    pairs = loaded.items() if isinstance(loaded, dict) else ()
    return {str(key): value for key, value in pairs if not isinstance(value, dict) and _is_flat(value)}


def _is_flat(value: object) -> bool:
    return not isinstance(value, list) or not any(isinstance(each, list | dict | tuple) for each in value)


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
