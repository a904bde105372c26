"""A Python traceback's frames, and the parser's position in it."""

import re
from typing import NamedTuple

from trainmon.detect.console.lines import Line
from trainmon.model.diagnosis import Library

_PLAIN = re.compile(r'File "([^"]+)", line (\d{1,9})(?:, in (\S+))?')
_RICH = re.compile(r"(\S+\.py):(\d{1,9}) in (\S+)$")
_NOTEBOOK = re.compile(r"(?:File )?([/~]\S+\.py)(?::(\d{1,9}),)? in ([\w.<>]+)\(")
_PACKAGE = re.compile(r"(?:site|dist)-packages/(\w+)")
# People run these from a clone, so their frames lie outside site-packages.
_CHECKOUT = re.compile(
    r"(?i)/(llama-?factory|ms-swift|verl|openrlhf|axolotl|megatron(?:-lm)?|torchtitan|fairseq|espnet|nemo|xtuner"
    r"|yolov\d+|ultralytics|detectron2|mm(?:detection|segmentation|pose|engine|cv|pretrain)|paddle[a-z]{3,12})"
    r"(?:-main|-master)?/"
)
_INSTALLED = re.compile(
    r"(?:site|dist)-packages/|(?:^|/)lib(?:64)?/python\d[\d.t]*/|(?i:(?:python|conda)[\d.]*|envs/[^/]+)/[Ll]ib/"
    r"|/torchinductor_|unsloth_compiled_cache/|/transformers_modules/"
)


def frame(line: Line) -> re.Match[str] | None:
    return _PLAIN.match(line.body) or _RICH.match(line.body) or _NOTEBOOK.match(line.body)


def own_place(line: Line) -> str:
    """Return a place such as "train.py:41 in main", or "" if the line is no frame in the user's code."""
    if not (found := frame(line)):
        return ""
    path, number, function = found[1].replace("\\", "/"), found[2], found[3]
    # The suffix leaves out `<frozen ...>`, `<string>`, Cython, and the scripts that pip puts in bin/.
    if not path.endswith(".py") or _INSTALLED.search(path):
        return ""
    return (
        path.rpartition("/")[2] + (f":{number}" if number else "") + (f" in {function}" if function else "")
    )


def library_of(lines: list[Line]) -> Library | None:
    """`lines` are a traceback's, down to its error."""
    frames = [
        (index, found[1].replace("\\", "/")) for index, line in enumerate(lines) if (found := frame(line))
    ]
    if not frames:
        return None
    path = frames[-1][1]
    if package := _PACKAGE.search(path):
        return Library(package[1], "inside")
    if checkout := _CHECKOUT.search(path):
        return Library(checkout[1], "checkout")
    # A subclass's method is called through `self`, and relies on what its base class passes.
    index, caller = frames[-2] if len(frames) > 1 else (0, "")
    is_overriding = (
        caller.endswith("trainer.py") and "self." in lines[index + 1].body and not _INSTALLED.search(path)
    )
    return Library(package[1], "override") if is_overriding and (package := _PACKAGE.search(caller)) else None


MAX_LINES = 500

_HEADING = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r"^File \"[^\"]+\", line \d")
_CHAIN = re.compile(r"During handling of the above exception|was the direct cause of the following")
_RAISED_AGAIN = re.compile(r"Exception during training:$")  # Detectron2 logs this, and then dies of it.
_SPAWNED = re.compile(r"Process \d+ terminated with the following")
# Python prints such a traceback and continues.
_NON_FATAL = re.compile(
    r"Exception ignored|^Logging error ---|Error in atexit|Exception in thread|^Thread \w+:$"
)
# Every line that the six expressions above match holds one of these, in lower case.
STRUCTURE_WORDS = (
    *("traceback (", 'file "', "above exception", "direct cause", "terminated with", "exception during"),
    *("exception ignored", "logging error", "atexit", "thread"),
)
_CLEANUP = re.compile(r"in _run_finalizers|resource_tracker\.py|in __del__")
_LOADING = re.compile(
    r"torch[/\\]serialization\.py.* in _?(?:legacy_)?load$|trainer_callback\.py.* in load_from_json$"
)
# A truncated file raises these. They do not mention a checkpoint, so the frames must.
_TRUNCATED = re.compile(r"EOFError|JSONDecodeError|OSError: \[Errno 22\]|struct\.error")
_SOURCE = re.compile(r"\w\(|^raise |^f?[\"']| = |│")


def is_structure(line: Line) -> bool:
    return any(
        each.search(line.body) for each in (_HEADING, _FRAME, _CHAIN, _SPAWNED, _RAISED_AGAIN, _NON_FATAL)
    )


def is_heading(line: Line) -> bool:
    return bool(_HEADING.search(line.body))


def continues_a_traceback(line: Line) -> bool:
    """Return whether the next traceback is chained to the last one, or nested in it."""
    return bool(_CHAIN.search(line.body) or _SPAWNED.search(line.body))


def is_source(line: Line) -> bool:
    return line.is_indented and bool(_SOURCE.search(line.body))


class Traceback(NamedTuple):
    lines_left: int = 0  # The exception is awaited for this many more lines.
    rank: int | None = None
    # The line before the heading introduced it, and decides whether it is survivable.
    announced: bool = False
    survivable: bool = False
    chained: bool = False
    from_the_top: bool = False  # A frame is at the script's top level, as in an uncaught exception.
    loading: bool = False  # A frame is loading a checkpoint.

    def is_truncated_checkpoint(self, exception: Line) -> bool:
        return self.loading and self.lines_left > 0 and bool(_TRUNCATED.search(exception.body))

    def then(self, line: Line, after_a_retry: bool) -> "Traceback":
        """Return the state after a structural line, such as a heading or a frame."""
        if _NON_FATAL.search(line.body):
            return Traceback(MAX_LINES, announced=True, survivable=True)
        if _SPAWNED.search(line.body):
            return Traceback(MAX_LINES, line.rank, announced=True)
        if _RAISED_AGAIN.search(line.body):
            return Traceback(MAX_LINES, announced=True, from_the_top=True)
        if _CHAIN.search(line.body):
            return self._replace(lines_left=MAX_LINES, announced=True, chained=True)
        if _HEADING.search(line.body) and not self.announced:
            return Traceback(MAX_LINES, survivable=after_a_retry, from_the_top=self.from_the_top)
        top = "in <module>" in line.body
        survivable = (self.survivable and not top) or bool(_CLEANUP.search(line.body))
        return self._replace(
            lines_left=MAX_LINES,
            announced=False,
            survivable=survivable,
            from_the_top=top or self.from_the_top,
            loading=self.loading or bool(_LOADING.search(line.body)),
        )
