"""What a printed line holds, and where. Lines that differ only in their digits share one layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from trainmon.model.line_tokens import (
    NUMBER,
    Bar,
    Counter,
    Pair,
    find_stage,
    join_split_pair,
    pairs_in,
    take_bar,
    take_bare_step,
    take_epoch,
    take_noise,
    take_step,
)
from trainmon.model.tags import MEAN, candidate, is_evaluation, is_reward, trainer_tag, words_of

MAX_OTHER_WORDS = 10  # A line with more words outside its pairs is prose.
JUDGED = ("loss", "eval_loss", "accuracy", "eval_accuracy")

# A line of its own, or a setting among others, says how many steps or epochs are planned.
_SETTING = r"""(?i)(?<![\w-])(?:--)?(?:{})['"]?\W{{1,4}}(?<!-)(\d{{1,3}}(?:[,_]\d{{3}})+|\d{{1,15}})(?:\.0)?(?![.\w])"""
_TOTAL = re.compile(_SETTING.format(r"total[ _](?:(?:training|train|optimization)[ _])?steps"))
_MAX_STEPS = re.compile(
    _SETTING.format(r"(?:max|total|num_train|max_train|train)[_-](?:steps|iters?|iterations|updates?)")
)
_EPOCHS = re.compile(_SETTING.format(r"(?:(?:num|max|n|total)[ _-])(?:train[_-])?epochs?|(?<!\w )epochs"))
# `scheduler.max_iters=9` and `LBFGS(max_iter=9)` limit one component, but `args.max_iters=9` limits the training. The
# name before the setting decides.
_OWNER = re.compile(r"""([a-z]\w*)['"]?(?:\.| ?\(|[:=] ?\{?)['"]?$""", re.IGNORECASE)
_WHOLE = re.compile(r"(?i)train|arg|namespace|conf|cfg|setting|opts?$|option|param|solver|info|main|root|run")
# A line such as `loss improved to 0.3, saving` quotes a value that was printed before.
_REMARK = re.compile(
    r"(?i)improv|decreas|increas|\bsav(?:ed|ing)|new best|\bload(?:ed|ing)\b|resum|early.?stop|wandb:|最佳模型|保存"
)
_EARLY_STOP = re.compile(
    r"(?i)^(?!.*(?:counter|patience\W+\d+\W*$|=)).*(?:early.?stop|stopping (?:training )?early|早停|提前停止)"
)
_TRAINING_TITLE = re.compile(r"(?i)train|epoch|step|iter|训练|^\W*$")
_PASS_TITLE = re.compile(r"(?i)\W*(?:train(?:ing)?\b(?! \w*(?:data|split|set|token))|epoch\W*\d|训练\W*$)")
# YOLO's header lists its losses between `GPU_mem` and `Instances`.
_LOSS_PARTS = re.compile(r"(?i)gpu_mem +(.+?) +(?:labels|targets|instances)\b")
_TRAINER_KEY = re.compile(r"'(?:epoch|global_step/max_steps)'")
_CELL = re.compile(r"[^\s|│┃,]+")
_WIDE_CELL = re.compile(r"[^\s|│┃,]+(?: [^\s|│┃,]+)*")
_IS_NUMBER = re.compile(NUMBER, re.IGNORECASE).fullmatch
_FRACTION = re.compile(r"(\d{1,15})(?:/(\d{1,15}))?")


class Values(NamedTuple):
    tags: tuple[str, ...] = ()
    places: tuple[slice, ...] = ()


class Totals(NamedTuple):
    steps: slice | None = None  # The job has computed this: `Total optimization steps = 500`.
    # This is only a setting, and a limit on the epochs may end the job sooner.
    max_steps: slice | None = None
    epochs: slice | None = None
    # In `Step: 20/4000` this is the 20. The total counts only if the curve is at that step.
    at: slice | None = None


@dataclass(slots=True)
class Layout:
    training: Values = field(default_factory=Values)
    evaluation: Values = field(default_factory=Values)
    loss: int | None = None  # This indexes the loss in `training`. In RL it may be a reward.
    epoch: Counter | None = None
    step: Counter | None = None
    rank: slice | None = None
    stage: slice | None = None  # It is the number of a fold, a stage, a trial or a seed.
    totals: "Totals | None" = None
    has_stage_or_totals: bool = False
    is_epoch_bar: bool = False  # It is a bar over the epochs, which counts those that are over.
    is_bar: bool = False  # Its step is a progress bar's.
    is_redraw: bool = False
    is_pass: bool = False  # Its title says that the bar is a pass over the training set.
    is_wipe: bool = False  # It is the row of spaces with which tqdm wipes its bar before it writes a line.
    of_trainer: bool = False  # It is a dictionary of Hugging Face's Trainer.
    finished: bool = False
    stops_early: bool = False  # It says that the job will not reach its total.
    # It has many other words, so it counts only if it looks like a loss line that other output has run into.
    is_prose: bool = False
    per_epoch: bool = False  # Its values are running means, which are whole only at the bar's end.
    parts: tuple[int, ...] = ()  # These training values add up to the loss, which is not printed.
    columns: tuple[str, ...] = ()  # It is the header of a table, with these columns.
    words: tuple[str, ...] = ()  # These words belong to no name or value.
    # Keys such as `top1` and `top5` differ only in digits, so their lines need different layouts.
    names: tuple[slice, ...] = ()

    @property
    def kind(self) -> tuple[object, ...]:
        """Identify the `print` that wrote the line, even if it adds a key now and then."""
        loss = None if self.loss is None else self.training.tags[self.loss]
        return loss, self.step and self.step.word.strip("\r[(|, "), self.is_bar


def layout_of(line: str, columns: Sequence[str] = ()) -> Layout | None:
    """`columns` are those of the last header."""
    layout, stage = _layout_of(line, columns), find_stage(line)
    found = [_find_setting(each, line) for each in (_TOTAL, _MAX_STEPS, _EPOCHS)]
    if any(found) and not (layout and (layout.step or layout.of_trainer or layout.columns)):
        layout = layout or Layout()
        layout.totals = Totals(*found)
    if stage:
        layout = layout or Layout()
        layout.stage = stage
    if layout:
        layout.has_stage_or_totals = bool(layout.stage or layout.totals)
    return layout


def _find_setting(pattern: re.Pattern[str], line: str) -> slice | None:
    for match in pattern.finditer(line):
        owner = _OWNER.search(line, max(0, match.start() - 40), match.start())
        if not owner or _WHOLE.search(owner[1]):
            return slice(*match.span(1))
    return None


def _layout_of(line: str, columns: Sequence[str]) -> Layout | None:
    if line.isspace():
        return Layout(is_wipe=True) if line.startswith("\r ") else None
    rest, bar = take_bar(line)
    if columns and (row := _row(bar.title if bar else line, columns, bar)):
        return row
    rest, rank = take_noise(rest)
    rest, epoch = take_epoch(rest)
    rest, step = take_step(rest)
    if bar and bar.unit.lower().endswith("b/s"):
        return None
    if not (step or epoch or bar):
        rest, step = take_bare_step(rest)
    rest = join_split_pair(rest)
    pairs = list(pairs_in(rest))
    layout = Layout(epoch=epoch, step=step, rank=rank, is_redraw=line.startswith("\r"))
    if bar and not (step and (step.word.isalpha() or step.total) and bar.counter.total is None):
        layout.step, layout.is_bar, layout.per_epoch = bar.counter, True, bar.is_keras
    is_remark = pairs and _REMARK.search(line, 0, pairs[0].value.stop)
    if pairs and not is_remark and _read_pairs(layout, pairs, line, rest):
        return layout
    if _EARLY_STOP.search(line):
        return Layout(stops_early=True)
    if bar and bar.counter.total and words_of(bar.title) in (["epoch"], ["train", "epoch"]):
        return Layout(epoch=bar.counter, is_epoch_bar=True)
    if bar:
        trains = _TRAINING_TITLE.search(bar.title) and not is_evaluation(bar.title) and not bar.is_keras
        is_pass = bool(_PASS_TITLE.match(bar.title))
        return Layout(epoch=epoch, step=bar.counter, is_bar=True, is_pass=is_pass) if trains else None
    if step and step.total and step.word.isalpha() and not epoch:
        return Layout(totals=Totals(step.total, at=step.number))
    if epoch and not step and len(re.findall(r"[^\W\d]+", rest)) <= 3 and not _REMARK.search(line):
        return Layout(epoch=epoch)
    return _header(line)


def _read_pairs(layout: Layout, pairs: list[Pair], line: str, rest: str) -> bool:
    """Fill in the values, and return whether it is a line of metrics."""
    layout.words = tuple(
        re.findall(r"[^\W\d_]+", "".join(each.before + " " for each in pairs) + rest[pairs[-1].value.stop :])
    )
    keys = {each.key for each in pairs}
    is_dict = bool(re.search(r"\{['\"]", line))
    layout.of_trainer = (
        is_dict
        and bool(_TRAINER_KEY.search(line))
        and any(re.match(r"loss$|eval_|train_runtime", key) for key in keys)
    )
    if layout.of_trainer and "train_runtime" in keys:
        layout.finished = True  # Its other values are means over the whole run.
        kept = {f"train/{each.key}": each.value for each in pairs if each.key in ("train_runtime", "epoch")}
        layout.training = Values(tuple(kept), tuple(kept.values()))
        return True
    if not (layout.epoch or layout.step or len(pairs) > 1 or len(layout.words) < 2):
        pairs = [each for each in pairs if each.signed]
    if (
        layout.step
        and len(pairs) == 1
        and not layout.words
        and pairs[0].key in ("train", "val")
        and not layout.is_bar
    ):
        pairs = [pairs[0]._replace(key=f"{pairs[0].key} loss")]  # llm.c and its forks print `0 train 10.0`.
    layout.is_prose = not is_dict and len(layout.words) > MAX_OTHER_WORDS + len(pairs)
    found = (
        {trainer_tag(each.key): each.value for each in pairs} if layout.of_trainer else _tags(pairs, layout)
    )
    if layout.of_trainer and layout.epoch:  # The Trainer's epoch is a fraction, not a counter.
        found["train/epoch"], layout.epoch = layout.epoch.number, None
    layout.names = tuple(each.place for each in pairs if re.search(r"\d", each.key))
    return _sort_values(layout, found, evaluates=layout.of_trainer and "loss" not in keys)


def _tags(pairs: list[Pair], layout: Layout) -> dict[str, slice]:
    """Name each value. In `val loss 0.3 acc 0.9`, `val` applies to both, up to the next `train` or `test`."""
    found: dict[str, slice] = {}
    side = ""
    for pair in pairs:
        before, own = _side(pair.before), _side(pair.key)
        side = before or side
        role = (each := candidate(pair.key)) and each.role
        alone = not found or all(map(is_evaluation, found))
        if own:
            tag, side = pair.key, own if " " in pair.key or not pair.key.isascii() or not side else side
        elif side in ("val", "test") and (role in JUDGED or (alone and not role)):
            tag = f"{side}/{pair.key}"
        else:
            tag = pair.key
        found.setdefault(tag + MEAN if layout.per_epoch and role in ("loss", "accuracy") else tag, pair.value)
        if pair.mean:
            found.setdefault(tag + MEAN, pair.mean)
    return found


@lru_cache(maxsize=1024)
def _side(text: str) -> str:
    return next((word for word in reversed(words_of(text)) if word in ("train", "val", "test")), "")


def _sort_values(layout: Layout, found: dict[str, slice], *, evaluates: bool = False) -> bool:
    training = {tag: place for tag, place in found.items() if not is_evaluation(tag)}
    evaluation = {tag: place for tag, place in found.items() if tag not in training}
    layout.training = Values((*training,), (*training.values(),))
    layout.evaluation = Values((*evaluation,), (*evaluation.values(),))
    roles = {index: each for index, tag in enumerate(training) if (each := candidate(tag))}
    losses = {index: (len(each.unknown), each.rank) for index, each in roles.items() if each.role == "loss"}
    rewards = (index for index, tag in enumerate(training) if is_reward(tag))
    layout.loss = min(losses, key=losses.__getitem__) if losses else next(rewards, None)
    if layout.loss is not None:
        return True
    judged = any((each := candidate(tag)) and each.role in JUDGED for tag in evaluation)
    return bool(evaluation) and (evaluates or judged or bool(layout.step or layout.epoch))


def _header(line: str) -> Layout | None:
    """A header begins with the epoch or the step, and names a loss."""
    for cell in (_WIDE_CELL, _CELL):
        columns = cell.findall(line)
        if (
            len(columns) < 2
            or any(map(_IS_NUMBER, columns))
            or words_of(columns[0]) not in (["epoch"], ["step"])
        ):
            continue
        if parts := _LOSS_PARTS.search(line):
            losses = parts[1].split()
            columns = [
                f"{each}_loss" if each in losses and "loss" not in each else each for each in line.split()
            ]
        if any((each := candidate(column)) and each.role == "loss" for column in columns):
            return Layout(columns=tuple(columns))
    return None


def _row(text: str, columns: Sequence[str], bar: Bar | None) -> Layout | None:
    cells = list(_CELL.finditer(text.rstrip(": ")))
    if len(cells) != len(columns) or not _FRACTION.fullmatch(cells[0][0]):
        return None
    is_yolo = "gpu_mem" in map(str.lower, columns)
    layout, found = Layout(per_epoch=is_yolo), {}
    for column, cell in zip(columns, cells, strict=True):
        meaning = words_of(column)
        if meaning in (["epoch"], ["step"]) and (match := _FRACTION.fullmatch(text, *cell.span())):
            counter = Counter(slice(*match.span(1)), slice(*match.span(2)) if match[2] else None, "column")
            layout.epoch, layout.step = (
                (counter, layout.step) if meaning == ["epoch"] else (layout.epoch, counter)
            )
        elif _IS_NUMBER(cell[0]) and not (is_yolo and "loss" not in column):
            found[column + MEAN * is_yolo] = slice(*cell.span())
    if bar:
        layout.step, layout.is_bar = bar.counter, True
    if not _sort_values(layout, found):
        return None
    if (
        is_yolo
        and layout.loss is not None
        and getattr(candidate(layout.training.tags[layout.loss]), "unknown", None)
    ):
        layout.parts = tuple(range(len(found)))
    return layout
