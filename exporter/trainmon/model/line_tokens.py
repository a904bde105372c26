"""The pieces of a printed line: counters, progress bars, and pairs of a name and a number.

Each function finds its pieces and blanks them out, keeping the line's length, so that places stay true.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d.]*,\d)(?:\.\d+)?|\d+(?:\.\d+|\.(?=[,)\]]))?|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf)\b"
MAX_KEY_WORDS = 5

_COUNT = r"(?P<count>\d{1,3}(?:,\d{3}){1,4}(?![\d.])|\d{1,15})(?!\.?\d|e[-+]\d| ?(?:ms|s|sec)\b)"
_OF = r"(?: *(?:/|of|out of) *(?P<total>\d{1,3}(?:,\d{3}){1,4}(?![\d.])|\d{1,15}))?"
_LEAD = r"(?:\((?:train|val|test)\))?['\"]?[ \t:=#\[(：_-]{0,12}['\"]?"
_START = (
    r"(?<![a-z_/-])(?<!total )(?<!max )(?<!best )(?<!num )(?<!of )(?<!per )(?<!skipped )(?<!nan )(?<!warmup )"
)
_EPOCHS = (
    rf"{_START}(?:train[_/]|cur(?:rent)?_)?(?:epoch|epo|ep|e(?=\d+ *[/|:\]])|轮次|轮数|周期)"
    rf"(?:_id|_idx|_num)?{_LEAD}{_COUNT}{_OF}",
    rf"(?<=after ){_COUNT}{_OF} epochs?",
    rf"第 *{_COUNT}{_OF} *(?:轮|个? *epoch|次训练|个周期)",
    rf"(?<=train: ){_COUNT}(?P<total>)(?= *\[ *\d+/)",
    # Without a word, the first of two counters in brackets is the epoch.
    rf"(?<=[\[(]) *{_COUNT}{_OF}(?=[\])] ?[\[(] *\d+ */|, +\d+\] )",
)
_STEP_WORDS = (
    r"(?:(?:train|trainer|training)/)?global[_ ]?steps?(?:/max_steps)?|num_updates",
    r"(?:train_|cur(?:rent)?_)?steps?|步数|步骤|训练次数",
    r"(?:train_)?(?:iters?|iterations?|itr|it)|updates?|迭代(?:次数)?",
    r"(?:mini-?)?batch(?:es|_?idx|_?id)?|episode|round|批次",
)
_STEPS = (
    *(rf"{_START}(?P<word>{words}){_LEAD}{_COUNT}{_OF}" for words in _STEP_WORDS),
    rf"(?<=after ){_COUNT}{_OF} (?P<word>steps?|iterations?|(?:mini-?)?batches|updates?)",
    rf"(?P<word>第) *{_COUNT}{_OF} *(?:步|批|次|个? *batch)",
    rf"(?P<word>[\[(|,]|^\r?) *{_COUNT} */ *(?P<total>\d{{1,15}})(?= *(?:[\])|(,:]|batches|- |$))",
    rf"(?P<word>\[\|+, ) *{_COUNT}(?P<total>)(?=\])",
)
_EPOCH_PATTERNS = [re.compile(each, re.IGNORECASE) for each in _EPOCHS]
_STEP_PATTERNS = [re.compile(each, re.IGNORECASE) for each in _STEPS]
# Clocks, dates, log levels, places in the source and launchers' prefixes hold numbers that are no metrics.
_NOISE = re.compile(
    r"\b[IW]\d{4} [\d:.]+ +\d+(?= )"  # glog's prefix ends with the thread's id.
    r"|\d{2,4}[-/]\d\d[-/]\d{2,4}T?|(?:\d\d[-/]\d\d )?(?:\d+ days?, )?\d+:\d\d:\d\d(?:[.,]\d+)?(?: [AP]M)?"
    r"|\([\w.]* ?pid=[^()]*\)|[\w./-]+\.(?:py|cpp|cc)\W{0,7}\d+|\b(?:INFO|DEBUG|WARNING)\b|\b[IW]\d{4}\b"
)
_RANK = re.compile(
    r"(?i)(?:\b(?:local_)?rank|\bgpu(?=\W{0,2}\d\])|\bdefault)[ :=_-]{0,2}(\d{1,6})(?![.\d])|^\r? *(\d{1,4}): (?=\D)"
)
_STAGE = re.compile(
    r"(?i)(?<![a-z])(?:fold|stage|phase|trial|seed|阶段)[ :=#\[_-]{0,4}(\d{1,9})(?!\w|\.\d)|第 *(\d{1,4}) *(?:折|阶段)"
    r"|\[HYDRA\]\s+#(\d{1,9}) : "
)
_BARS = (
    # tqdm has a colon after any description, a percentage, a counter and a bracket, which ends with the postfix.
    re.compile(
        r":? *\d+%(?:\|[^|]*\||(?= +\d+/\d+ \[)) *(?P<count>\d+)/(?P<total>\d+) *(?:\[[^,\]]*(?:, *[\d.?]+ ?(?P<unit>\w+/\w+))?)?"
    ),
    re.compile(
        r"(?:(?:: ){1,2}|(?<![\w.]))(?P<count>\d+)(?P<total>)(?:it|batch|step) \[[\d:]+, *[\d.?]+ ?(?P<unit>\w+/\w+)"
    ),
    re.compile(
        r"(?: *\d+%)? [━╸╺─]{4,}[━╸╺─ ]* (?P<count>\d+)/(?P<total>\d+)(?:[ •|:<-]+[\d.:]+ ?(?:it/s|s/it|s)?)*(?P<unit>)"
    ),
)
_KERAS = re.compile(r"\r? *(?P<count>\d+)/(?P<total>\d+|Unknown) +(?:\[[=>.]+\]|━+|(?=- \d+s))(?P<unit>)")
# In `loss over 100 batches: 0.3`, the 100 is part of the name.
_COUNTED = r" (?:batches|samples|images|examples|steps|epochs|iterations) ?[:=]"
_VALUE = re.compile(
    rf"(?<![a-z\d_.@/#])(?<![a-z\d]-)(?P<value>{NUMBER})"
    r"(?:(?<=nan|inf)\.0*)?"  # Lightning pads these as it does numbers.
    rf"(?![\d_]|\.\d|\w*[@_]|\w*['\")]? ?[:=：]|-\d| ?/ ?\d|{_COUNTED})(?P<unit>[a-z%/]*)"
    rf"(?: ?\( *(?P<mean>{NUMBER})[a-z%]* *\))?",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(
    r"['\"\]]? *(?P<sign>[:=：]|->|\b(?:is|was)\b|为|是)?[\s:]*(?:['\"\[]+ *)?(?:(?:tensor|np\.\w+|array|tf\.Tensor)\(\[?)?$"
)
_DELIMITER = re.compile(
    r"[,|;{}\[\]\t\r，、；:：=>*#'\"]|(?:^|\s)-+(?:\s|$)|--|\s\s|\.(?:\s|$)|\((?![^()]*\))|^[^(]*\)"
)
_FILLER = re.compile(r"(?i)^(?:\W|\d+\b|(?:with|the|and|at|has|a|current|sec|secs|s|ms)\s+)+")
# `Loss at step 100: 2.2` has its counter between the name and the value.
_SPLIT_PAIR = re.compile(
    r"(?i)(?:loss|acc(?:uracy)?|损失)(?P<gap>(?: \([a-z ]+\))? *(?:at|after|for|in|on|of|@)? *[(\[]? *\|[| ,]*[)\]]? *"
    r"(?:[:=：]|is|was))(?= *(?:[-+.\d]|nan|inf))"
)
# `[20] loss=1.8` and `20 train 1.8` have a counter with no word. Only its rising shows that it is one.
# A Unix time rises too, but has ten digits.
_BARE = re.compile(r"(?i)^[\s|\]:-]*(?P<word>\[?) *(?P<count>\d{1,9})(?P<total>)(?:\] *|[ ,|]+)(?=[a-z损训])")
BARE = "bare"
_SCALED = re.compile(r"[kKMBG]$")  # `1.2M` may be decimal or binary, so it is not read.


@dataclass(frozen=True, slots=True)
class Counter:
    number: slice
    total: slice | None
    word: str = ""


class Bar(NamedTuple):
    counter: Counter
    title: str
    unit: str
    is_keras: bool


class Pair(NamedTuple):
    key: str
    place: slice  # The key stands here in the line.
    value: slice
    mean: slice | None  # Some writers add the running mean in parentheses.
    signed: bool  # A sign such as `:` or `=` stands between the key and the value.
    before: str  # This text lies between the last pair and the key.


def _blank(line: str, start: int, end: int, filler: str = "|") -> str:
    return line[:start] + filler * (end - start) + line[end:]


def _counter(match: re.Match[str]) -> Counter:
    total = slice(*match.span("total")) if (match["total"] or " ")[0].isdigit() else None
    return Counter(slice(*match.span("count")), total, match.groupdict().get("word", "").lower())


def take_noise(line: str) -> tuple[str, slice | None]:
    """Return the line without its noise, and where it names a rank."""
    line = _NOISE.sub(lambda match: "|" * len(match[0]), line)
    if match := _RANK.search(line):
        return _blank(line, *match.span()), slice(*match.span(match.lastindex or 0))
    return line, None


def find_stage(line: str) -> slice | None:
    """Return where the line numbers one of several trainings."""
    match = _STAGE.search(line)
    return slice(*match.span(match.lastindex or 0)) if match else None


def take_bar(line: str) -> tuple[str, Bar | None]:
    match = _KERAS.match(line) or next(filter(None, (each.search(line) for each in _BARS)), None)
    if match is None:
        return line, None
    bar = Bar(_counter(match), line[: match.start()], match["unit"] or "", match.re is _KERAS)
    return _blank(line, *match.span()), bar


def take_epoch(line: str) -> tuple[str, Counter | None]:
    return _take(line, _EPOCH_PATTERNS)


def take_step(line: str) -> tuple[str, Counter | None]:
    return _take(line, _STEP_PATTERNS)


def take_bare_step(line: str) -> tuple[str, Counter | None]:
    if match := _BARE.match(line):
        return _blank(line, *match.span()), Counter(slice(*match.span("count")), None, BARE + match["word"])
    return line, None


def join_split_pair(line: str) -> str:
    """Close the gap that the blanked counter has left in `Loss at step 100: 2.2`."""
    if match := _SPLIT_PAIR.search(line):
        start, end = match.span("gap")
        return line[:start] + ":".ljust(end - start) + line[end:]
    return line


def _take(line: str, patterns: list[re.Pattern[str]]) -> tuple[str, Counter | None]:
    """The first pattern that matches wins. A side such as `(val)` is left in the line."""
    for pattern in patterns:
        if match := pattern.search(line):
            side = re.search(r"(?i)\((?:val|test)\)", match[0])
            rest = _blank(line, *match.span())
            if side:
                rest = rest[: match.start()] + side[0] + rest[match.start() + len(side[0]) :]
            return rest, _counter(match)
    return line, None


def pairs_in(line: str) -> Iterator[Pair]:
    start = 0
    for match in _VALUE.finditer(line):
        lead = line[start : match.start()]
        separator = _SEPARATOR.search(lead, max(0, len(lead) - 80))
        named = lead[: separator.start()] if separator else lead
        words = _FILLER.sub("", _DELIMITER.split(named)[-1]).split()
        key = " ".join(words[-MAX_KEY_WORDS:])
        if key and not _SCALED.match(match["unit"]):
            mean = slice(*match.span("mean")) if match["mean"] else None
            place = slice(start + max(0, named.rfind(key)), start + len(named))
            signed = bool(separator and separator["sign"])
            yield Pair(key, place, slice(*match.span("value")), mean, signed, line[start : place.start])
            start = match.end()
        elif not key or match["unit"]:
            line = _blank(line, *match.span())
