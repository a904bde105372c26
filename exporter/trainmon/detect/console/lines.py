"""The classification of one console line, without its colours and prefixes."""

import math
import re
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

from trainmon.model.line_layout import layout_of
from trainmon.model.tags import MEAN, candidate

MIN_WRAP_WIDTH = 50  # No terminal or logger is assumed to wrap a shorter line.
LINE_END_BYTES = 2048  # Only this much of a long line's start and of its end is read.

_COLOUR = re.compile(r"(?:\x1b|\^\[|#033)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b]{0,300}(?:\x07|\x1b\\)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
_CONTROL_BYTES = bytes([*range(9), *range(11, 32), 127])
_ESCAPES = (b"^[", b"#033", b"\xc2", "\ufeff".encode())
_PREFIXES = re.compile(
    r"""(?:[\s|│>:-]{1,200}
    | \[(?!Errno)[^\[\]]{0,120}\] | <std(?:out|err)> | std(?:out|err)\ [FP]\b
    | \([\w.<>-]{1,80}(?:\ rank=\d{1,6})?\ pid=[^()]{1,100}\) | \((?:pid=[^()]{1,60}|raylet[^()]{0,40})\)
    | \d{2,4}[-/]\d\d[-/]\d{2,4}T? | \d\d-\d\d(?=\ \d\d:\d\d:)
    | \d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?
    | (?:[A-Z][a-z]{2}\ )?[A-Z][a-z]{2}\ +\d+\ \d\d:\d\d:\d\d(?:\ \d{4})?
    | [IWE]\d{4}\ [\d:.]+\ +\d+\ \S{1,120}\] | \w{1,60}\.py:\d{1,6}\] | (?:INFO|ERROR|CRITICAL|WARNING)\b
    | [a-z0-9.-]{0,60}\d(?::(?=\s|$)|\ +\|) | [a-z][\w-]{0,60}\ +\|(?=\s)
    ){1,40}""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\b[EFWI]\d{3,4} \d\d:\d\d|\[INFO\]|slurmstepd|srun: |NCCL (?:WARN|INFO)")
_BAR = re.compile(r"\d%\||\d ?(?:it/s|s/it|m?s/step)|━━|\[=*>\.*\]")
_BAR_PLACE = re.compile(r"([^|]{0,200})%\|[^|]{0,300}\| *(\d+)")
_BAR_END = re.compile(r"(?:[\d?] ?[A-Za-z]{1,10}/s|\ds/[a-z]{1,10})(?:,[^\[\]]{0,300})?\]")
_RANKS = [
    re.compile(pattern)
    for pattern in (
        r"(?i)\[rank[ :=]?(\d{1,6})\]",
        r"(?i)\brank(?:id)?[ :=]{0,2}(\d{1,6})\b",
        r"\[(?:\d+,)?(\d{1,6})\]<std",
        r"\[default(\d{1,3})\]",
        r"local_rank: (\d{1,3})",
        r"\b[Pp]rocess (\d{1,3}) terminated",
        r"^ *(\d{1,5}): ",
    )
]
_NAME = r"(?:\w{1,40}\.){0,9}(?:[A-Z_]\w{0,60})?(?:Error|Exception)"
_EXCEPTION = re.compile(
    rf"(?!Error\b){_NAME}(?:\([\w.]+\)| \(see above for traceback\))?(?::(?!\s*[\d.e%-]+$)|$)|what\(\):"
)
_LAST_OF_TRACEBACK = re.compile(
    rf"^(?:(?:\w+\.)+(?:[A-Z][a-z]\w+|error|timeout|gaierror)|StopIteration|{_NAME})(?::|$)|(?<![\w.'\"]){_NAME}: \S"
)
# A script's own exception may have any name, such as `LossDiverged`.
_OWN_CLASS = re.compile(
    r"(?:[\w<>]+\.)*(?!\w*Warning|Note|Hint|Info|KeyboardInterrupt)(?:(?:[A-Z][a-z\d]+){2,}(?:: |$)|[A-Z][a-z]{3,}: [^\d\s])"
)
_WARNING = re.compile(
    r"(?<!NCCL )\bWARN(?:ING)?\b|[Ww]arning\b[:\]]|\[W[ \d]|\bW\d{4} \d|: W |NCCL INFO|\bDEBUG\b"
)
_CONDA = re.compile(r"CommandNotFoundError|Conda\w*Error")  # A job script continues after these.
_SAMPLE = re.compile(
    r"(?i)\W{0,4}(?:(?:sample|generat(?:ed|ion)|prompt|completion|prediction|question|answer|assistant)s?"
    r"(?: (?:text|output|response))?|model (?:output|response)|样例|生成结果|回答)[ #\[]{0,2}\d{0,9}\]?[\"']?[:：]"
)
_LOGGED_ERROR = re.compile(r"(?<!wandb: )\b(?:ERROR|CRITICAL|FATAL)\b|[a-z]Error(?:: |\()")
RECOVERY_PHRASE = re.compile(
    r"(?i)\b(?:retrying|will retry|trying (?:again|(?:a smaller )?batch)"
    r"|skipping|skipped (?:this|batch)|falling back|fall(?:s| )?back to"
    r"|ignoring|continuing|recover(?:ing|ed)|(?:reducing|halving|decreasing) (?:the )?(?:\w+[ _-])?batch"
    r"|(?:if|when) you (?:see|get|encounter|run|hit)|in case of|to avoid (?:cuda|oom|out))"
)
_AROUND_LOSS = re.compile(r"(?i)(?:loss|损失).{0,50}")
_DIGITS = str.maketrans("123456789", "000000000")
_COLUMN_NAN = re.compile(r"\d+/\d+ +[\d.]+G +(?:[\d.]+ +)*nan\b")
_NAN_NORM = re.compile(r"grad_norm['\"]?[:=] ?['\"]?nan")
# Megatron leaves the loss out of a skipped step, and a scale of 1 cannot fall any further.
_SKIPPED_AT_MINIMUM_SCALE = re.compile(r"loss scale: [01]\.0 \| grad norm: (?:nan|inf)")
_COUNT = re.compile(
    r"(?i)(?<![a-z_])(?:global_|train_)?(?:steps?|iters?|iteration|epoch|batch|updates?|episodes?)"
    r"[\s:=\[('\"#]{0,12}\d+"
)
_SCORE = re.compile(r"(?i)(?:acc(?:uracy)?|reward|rew_mean|ppl|损失|准确率)['\"]?[\s:=：|]{1,20}-?\d+\.\d")
_NOT_TRAINING = re.compile(
    r"(?i)(?<![a-z])(?:load|download|upload|fetch|map:|sav|writing|resum|srun|slurm|wandb:|swanlab:|frame #|file \")|B/s"
    r"|overall training speed"
)
# Every line of progress holds one of these, in lower case.
PROGRESS_WORDS = (
    *("loss", "step", "iter", "epoch", "batch", "update", "episode", "acc", "reward", "rew_", "ppl"),
    *("损失", "准确率", "%|", "it/s", "s/it", "━━", "[=", "[>"),
)


class Line(NamedTuple):
    text: str
    body: str  # This omits launchers' and loggers' prefixes, and any progress bar before it.

    @property
    def rank(self) -> int | None:
        return next((int(match[1]) for each in _RANKS if (match := each.search(self.text))), None)

    @property
    def prefix(self) -> str:
        return self.text.rstrip(" │").removesuffix(self.body)

    @property
    def is_indented(self) -> bool:
        return self.prefix.endswith(("  ", "\t", "│ "))

    @property
    def looks_wrapped(self) -> bool:
        unfinished = len(self.text) >= MIN_WRAP_WIDTH and not self.body.endswith(tuple(".!?'\")"))
        return unfinished or self.body.endswith("Warning:")

    def interrupts(self, rank: int | None) -> bool:
        """Return whether the line cannot belong to a message that this rank began."""
        return bool(_HEADER.search(self.text)) or (rank is not None and self.rank not in (None, rank))

    def raises(self, in_traceback: bool) -> bool:
        """Return whether this is the line of a traceback that names the exception."""
        return bool(_EXCEPTION.match(self.body) or (in_traceback and self._ends_a_traceback))

    @property
    def _ends_a_traceback(self) -> bool:
        return bool(
            _LAST_OF_TRACEBACK.search(self.body) or (_OWN_CLASS.match(self.body) and not self.is_indented)
        )

    @property
    def reports_an_error(self) -> bool:
        """Return whether a logger wrote the line as an error, or it quotes an exception."""
        return bool(_LOGGED_ERROR.search(self.text))

    def warns(self, raises: bool) -> bool:
        """Return whether the line's writer expects to continue. An exception's own message does not count."""
        if raises:
            return bool(_WARNING.search(self.text.removesuffix(self.body)) or _CONDA.match(self.body))
        return bool(_WARNING.search(self.text) or RECOVERY_PHRASE.search(self.text))

    @property
    def is_sample(self) -> bool:
        """Return whether it shows a prompt or what a model wrote, which may quote any error."""
        return bool(_SAMPLE.match(self.body))

    @property
    def is_bar(self) -> bool:
        return bool(_BAR.search(self.text))

    @property
    def step(self) -> str:
        """Return a key that differs between steps, but not between redraws of the same bar."""
        bar = _BAR_PLACE.match(_without_prefixes(self.text))
        if bar and not self.body.startswith("{"):
            return bar[1] + bar[2]
        counts = [] if _has_loss(self.body) else _COUNT.findall(self.body)
        if counts:  # Several lines may report one step.
            return " ".join(counts + re.findall(r"\d{1,12}/\d", self.body))
        return self.body or self.text

    @property
    def is_progress(self) -> bool:
        text = self.text
        if _has_loss(text):
            return "wandb:" not in text and not self.body.startswith("loss_dict")
        counts = (
            self.is_bar
            or _SCORE.search(text)
            or (_COUNT.search(self.body) and re.search(r"\d[./]\d", self.body))
        )
        return bool(counts) and not _NOT_TRAINING.search(text)

    @property
    def loss_is_finite(self) -> bool | None:
        """Return None if the line has no training loss."""
        if _COLUMN_NAN.search(self.text) or _SKIPPED_AT_MINIMUM_SCALE.search(self.text):
            return False
        places = _loss_places(self.text.translate(_DIGITS))
        losses = [float(self.text[place].replace(",", "")) for role, place in places if role == "loss"]
        if not losses:
            return None
        hidden = losses[0] == 0 and _NAN_NORM.search(self.text)  # Hugging Face prints NaN as 0.
        return all(map(math.isfinite, losses)) and not hidden


def _has_loss(text: str) -> bool:
    """Only what surrounds the word is read, since long lines seldom share a shape."""
    return any(_loss_places(each[0].translate(_DIGITS)) for each in _AROUND_LOSS.finditer(text))


@lru_cache(maxsize=256)
def _loss_places(shape: str) -> tuple[tuple[str, slice], ...]:
    """Return each loss's role and place, by the grammar that reads the metrics."""
    if not ("loss" in shape.lower() or "损失" in shape) or not (layout := layout_of(shape)):
        return ()
    values = (
        pair
        for each in (layout.training, layout.evaluation)
        for pair in zip(each.tags, each.places, strict=True)
    )
    roles = ((found.role, place) for tag, place in values if (found := candidate(tag.removesuffix(MEAN))))
    return tuple(each for each in roles if each[0] in ("loss", "eval_loss"))


def shorten(raw: bytes) -> bytes:
    return raw if len(raw) <= 2 * LINE_END_BYTES else raw[:LINE_END_BYTES] + b" " + raw[-LINE_END_BYTES:]


def parse_raw(raw: bytes) -> Line:
    return parse(plain(shorten(raw)))


def parse_many(raws: list[bytes]) -> tuple[list[str], list[str]]:
    """Return the texts and the bodies that `parse_raw` would, at a third of its cost."""
    if max(map(len, raws)) > 2 * LINE_END_BYTES:
        raws = [*map(shorten, raws)]
    block = b"\n".join(raws)
    if len(block.translate(None, _CONTROL_BYTES)) < len(block) or any(map(block.__contains__, _ESCAPES)):
        texts = [*map(plain, raws)]
    else:
        texts = [*map(str.rstrip, block.decode(errors="replace").split("\n"))]
    bodies = [
        text[found.end() :] if found else text
        for text, found in zip(texts, map(_PREFIXES.match, texts), strict=True)
    ]
    odd = ("]" in text or "│" in text for text in texts)
    for index in compress(range(len(texts)), odd):
        bodies[index] = parse(texts[index]).body
    return texts, bodies


def plain(raw: bytes) -> str:
    text = raw.decode(errors="replace")
    if not text.isprintable() or "^[" in text or "#033" in text:
        text = _CONTROL.sub("", _COLOUR.sub("", text))
    return text.rstrip()


def parse(text: str) -> Line:
    has_bar = "]" in text and ("/s" in text or "s/" in text)
    start = max((match.end() for match in _BAR_END.finditer(text)), default=0) if has_bar else 0
    return Line(text, _without_prefixes(text[start:]).rstrip(" │"))


def _without_prefixes(text: str) -> str:
    prefixes = _PREFIXES.match(text)
    return text[prefixes.end() :] if prefixes else text
