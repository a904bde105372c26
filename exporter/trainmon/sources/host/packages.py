"""Checks the packages in a traceback against what they, and the project, declare. It imports none of them."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized

if TYPE_CHECKING:
    from packaging.requirements import Requirement

MAX_FACTS, MAX_BYTES, PROJECT_DEPTH = 2, 2**16, 3
_INSTALLED = re.compile(r"""(/[^\s"'(]*?/(?:site|dist)-packages)/(\w+)""")
_FRAME = re.compile(r'File "(/[^"]+)"')
_RELATIONS = {
    "<": Localized("below {}", "低于 {}"),
    "<=": Localized("{} or older", "不高于 {}"),
    ">": Localized("above {}", "高于 {}"),
    ">=": Localized("{} or newer", "不低于 {}"),
    "!=": Localized("other than {}", "不是 {}"),
    "~=": Localized("close to {}", "接近 {}"),
}


class Installed(NamedTuple):
    version: str
    folder: Path  # It holds the package's metadata.


def with_versions(diagnosis: Diagnosis) -> Diagnosis:
    """The traceback's paths show the job's environment. It blocks."""
    places = dict.fromkeys(reversed(_INSTALLED.findall(diagnosis.traceback)))  # The innermost comes first.
    if not places:
        return diagnosis
    installed = {
        name: each
        for site in reversed([*{site: None for site, _ in places}])
        for name, each in _installed(site)
    }
    involved = [*dict.fromkeys(_name(module) for _, module in places)]
    error = {*map(_name, re.findall(r"[A-Za-z][\w-]+", diagnosis.evidence))}
    facts = (
        fact
        for who, wanted in (*_of_packages(involved, installed), *_of_project(diagnosis.traceback))
        if (name := _name(wanted.name)) in installed
        and (name in involved or name in error or who.startswith(f"{involved[0]} "))
        and (fact := _conflict(who, wanted, installed[name].version))
    )
    return replace(diagnosis, versions=tuple(dict.fromkeys(facts))[:MAX_FACTS])


def _name(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _installed(site: str) -> Iterator[tuple[str, Installed]]:
    with contextlib.suppress(OSError):
        for entry in os.listdir(site):
            if found := re.fullmatch(r"([\w.]+)-(\d[^-]*)\.dist-info", entry):
                yield _name(found[1]), Installed(found[2], Path(site, entry))


def _of_packages(names: list[str], installed: dict[str, Installed]) -> Iterator[tuple[str, "Requirement"]]:
    for name in filter(installed.__contains__, names):
        declared = re.findall(r"(?m)^Requires-Dist: (.+)", _text(installed[name].folder / "METADATA"))
        yield from ((f"{name} {installed[name].version}", each) for each in _requirements(declared))


def _of_project(traceback: str) -> Iterator[tuple[str, "Requirement"]]:
    own = (
        Path(path)
        for path in _FRAME.findall(traceback)
        if "-packages/" not in path and "/lib/python" not in path
    )
    for folder in dict.fromkeys(folder for path in own for folder in path.parents[:PROJECT_DEPTH]):
        if text := _text(folder / "requirements.txt"):
            yield from (
                ("requirements.txt", each) for each in _requirements(re.sub(r"\s*#.*", "", text).splitlines())
            )
            return


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MAX_BYTES).decode("utf-8-sig", "replace")
    return ""


def _requirements(lines: list[str]) -> Iterator["Requirement"]:
    """One with a marker holds only for an extra, or for a platform that we may not share with the job."""
    from packaging.requirements import InvalidRequirement, Requirement  # Only a crash needs it.

    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            if not (wanted := Requirement(line)).marker:
                yield wanted


def _conflict(who: str, wanted: "Requirement", version: str) -> Localized | None:
    with contextlib.suppress(ValueError):
        for broken in (each for each in wanted.specifier if not each.contains(version, prereleases=True)):
            en, zh = _RELATIONS.get(broken.operator, Localized("{}", "为 {}")).format(broken.version)
            command = f'`pip install "{wanted.name}{wanted.specifier}"`'
            return Localized(
                f"{who} needs {wanted.name} {en}, and you have {version}: {command}.",
                f"{who} 要求 {wanted.name} 的版本{zh}，而当前是 {version}：{command}。",
            )
    return None
