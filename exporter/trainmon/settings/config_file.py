"""The YAML file, whose values become the defaults of a command's options."""

import difflib
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import click

from trainmon.model.errors import yaml_fault
from trainmon.model.lazy import yaml


def _loader() -> Any:
    class Loader(yaml.BaseLoader):
        """A loader that leaves values as text for the options to convert, so `off` and `0123` stay as typed."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
            seen = set()
            for key, _ in node.value:
                name = str(key.value).replace("-", "_")
                if name in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(name)
            return super().construct_mapping(node, deep)

    return Loader


def load_config(ctx: click.Context, _option: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    options = {param.name: param for param in ctx.command.params if param.name and param.expose_value}
    ctx.default_map = {}
    for key, value in _read(path).items():
        name = key.replace("-", "_")
        if name not in options:
            _check_known(ctx, path, key)
        elif value not in ("", "~", "null"):
            try:
                ctx.default_map[name] = _checked(ctx, options[name], value)
            except click.BadParameter as error:
                raise click.UsageError(f"{path}: {key!r}: {error.message}") from None


def _checked(ctx: click.Context, option: click.Parameter, value: Any) -> Any:
    """Validate the value here, since click would blame a bad one on a flag that nobody typed."""
    # A bare `-` in a list is no item; as a path it would mean the working directory.
    items = [item for item in _items(value) if item != ""] if option.multiple else [value]
    for item in items:
        if not isinstance(item, str):
            raise click.BadParameter("it takes plain text or a number; put quotes around [ or {")
        try:
            option.type.convert(item, option, ctx)
        except UnicodeEncodeError:
            raise click.BadParameter("this locale cannot spell the path; set PYTHONUTF8=1") from None
    return items if option.multiple else value


def _check_known(ctx: click.Context, path: Path, key: str) -> None:
    """Refuse a key that no command knows. One file serves every command, so another's key is no error."""
    group = ctx.find_root().command
    commands = [ctx.command]
    if isinstance(group, click.Group):
        commands += filter(None, (group.get_command(ctx, name) for name in group.list_commands(ctx)))
    commands = [each for each in commands if any(param.name == "config" for param in each.params)]
    options = [param for each in commands for param in each.params if isinstance(param, click.Option)]
    known = {
        option.name: option for option in options if option.name and option.envvar and option.expose_value
    }
    if key.replace("-", "_") not in known:
        shown = [name for name, option in known.items() if not option.hidden]
        raise click.UsageError(f"{path}: {unknown_key(key, shown)}")


def _items(value: Any) -> list[Any]:
    """Return a repeatable option's values. `{a: [x, y]}` is short for `[a=x, a=y]`."""
    if isinstance(value, dict):
        return [f"{key}={item}" for key, items in value.items() for item in _items(items)]
    return value if isinstance(value, list) else [value]


def unknown_key(key: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
    return f"unknown key {key!r}; the nearest is {nearest!r}"


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), Loader=_loader()) or {}
    except yaml.YAMLError as error:
        raise click.UsageError(yaml_fault(path, error)) from None
    if not isinstance(content, dict):
        raise click.UsageError(yaml_fault(path))
    return content
