"""The end of a console log, as a terminal would show it."""

from trainmon.detect.console.lines import plain
from trainmon.model.secrets import mask

MAX_BYTES = 2**14
MAX_SEARCHED_BYTES = 2**18  # Progress bars may take this much room, and still leave the lines before them.


def end_of_log(data: bytes) -> bytes:
    """Return the last lines. More output may be added to the result, and the whole be cut again."""
    data = data[-MAX_SEARCHED_BYTES:]
    if b"\r" in data:  # Only the last state of a line that was written over is kept.
        data = b"\n".join(line[line.rstrip(b"\r").rfind(b"\r") + 1 :] for line in data.split(b"\n"))
    if len(data) <= MAX_BYTES:
        return data
    # Half a line could hold a secret without the name by which it is recognised.
    data = data[-MAX_BYTES:]
    return data[data.find(b"\n", 0, -1) + 1 :]


def readable(end: bytes) -> str:
    return mask("\n".join(map(plain, end.split(b"\n"))).strip("\n"))
