"""The frames of a traceback, and which of them are in the user's own code."""

import re

from trainmon.detect.console.lines import Line

_PLAIN = re.compile(r'File "([^"]+)", line (\d{1,9})(?:, in (\S+))?')
_RICH = re.compile(r"(\S+\.py):(\d{1,9}) in (\S+)$")
_INSTALLED = re.compile(
    r"(?:site|dist)-packages/|(?:^|/)lib(?:64)?/python\d[\d.t]*/|(?i:(?:python|conda)[\d.]*|envs/[^/]+)/[Ll]ib/"
    r"|/torchinductor_|unsloth_compiled_cache/|/transformers_modules/"
)


def frame(line: Line) -> re.Match[str] | None:
    return _PLAIN.match(line.body) or _RICH.match(line.body)


def own_place(line: Line) -> str:
    """Return a place such as "train.py:41 in main", or "" if the line is no frame in the user's code."""
    if not (found := frame(line)):
        return ""
    path, number, function = found[1].replace("\\", "/"), found[2], found[3]
    # The suffix leaves out `<frozen ...>`, `<string>`, Cython, and the scripts that pip puts in bin/.
    if not path.endswith(".py") or _INSTALLED.search(path):
        return ""
    return f"{path.rpartition('/')[2]}:{number}" + (f" in {function}" if function else "")
