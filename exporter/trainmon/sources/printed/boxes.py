"""Stable-Baselines3 prints each report as a box with a row for each value, under headings such as `train/`."""

import re

MAX_BYTES = 2**13
_BOX = re.compile(rb"(?m)^-{10,}\r?\n((?:\| .*\|\r?\n)+)-{10,}\r?$")
_ROW = re.compile(rb"\| +(\S+) +\| (\S*) *\|")
_OPEN = re.compile(rb"(?m)(?<!\|\n)(?<!\|\r\n)^-{10,}\r?\n(?:\| .*\|\r?\n)*\Z")


def start_of_open_box(block: bytes) -> int:
    """Return where a box begins whose end has yet to come, or else the end of the block."""
    found = _OPEN.search(block, max(0, len(block) - MAX_BYTES))
    return found.start() if found else len(block)


def boxes_as_lines(block: bytes) -> bytes:
    return _BOX.sub(_as_line, block)


def _as_line(box: re.Match[bytes]) -> bytes:
    heading, values = b"", {}
    for name, value in _ROW.findall(box[1]):
        if value:
            values[heading + name] = value
        else:
            heading = name
    if (step := values.pop(b"time/total_timesteps", None)) is None:
        return box[0]
    return b", ".join([b"global_step: " + step, *(b"%s: %s" % each for each in values.items())])
