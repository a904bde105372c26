"""Follows a log line by line, and keeps the error that best explains its end."""

import re
from typing import NamedTuple

from trainmon.detect.console.candidates import Candidate, repeats, replaces, warning_explains
from trainmon.detect.console.causes import SYMPTOMS
from trainmon.detect.console.lines import CARRIES_ON, Line
from trainmon.detect.console.patterns import Pattern, find_sign, is_alarming, squeeze
from trainmon.detect.console.tracebacks import Traceback, is_source, is_structure
from trainmon.model.secrets import mask

MESSAGE_LINES = 12  # how far one error's message can run on
MESSAGE_CHARACTERS = 240
STRAGGLING_STEPS = 5  # what a job can still print once it is doomed

# Said by a framework, unlike a job script's "Training finished", which follows a crash too.
_FINISHED = re.compile(
    r"^\{'train_runtime|train_samples_per_second|Trainer\.fit` stopped|exits successfully|Training completed\. Do not"
    r"|after training is done|epochs completed in"
)
_SAYS_FINISHED = re.compile(r"(?i)training (?:is |has )?(?:complete|finished|done)|finished training")
_RESUMES = re.compile(r"(?i)resum(?:ing|ed)|restor(?:ing|ed)|continuing training")
_INTERRUPTED = re.compile(r"^KeyboardInterrupt|(?:Detected |- )Keyboard ?[Ii]nterrupt|got signal: 2\b")
_GLOBAL_RANK = re.compile(r"rank +: (\d{1,6}) \(local_rank: (\d{1,3})\)")


def marks_a_turn(line: Line) -> bool:
    """Whether the line, though no error, can change the story."""
    turns = (_FINISHED, _SAYS_FINISHED, _RESUMES, _INTERRUPTED, _GLOBAL_RANK)
    return is_structure(line) or any(each.search(line.body) for each in turns)


class Message(NamedTuple):
    """An error or a warning, which may go on over the next lines."""

    lines_left: int = 0
    end: str = ""  # its last words so far
    rank: int | None = None
    raises: bool = False
    warns: bool = False
    is_failure: bool = False
    reports_an_error: bool = False
    is_cut: bool = False  # whether its last line looks wrapped

    def then(self, line: Line) -> "Message":
        end = f"{self.end} {line.body}"
        if len(end) > MESSAGE_CHARACTERS:
            end = mask(end)[
                -MESSAGE_CHARACTERS:
            ]  # it may become evidence, and the cut may part a secret from its name
        following = self._replace(lines_left=self.lines_left - 1, end=end)
        return following._replace(is_cut=line.looks_cut, reports_an_error=line.reports_an_error)


class LogAnalyzer:
    """Its fields hold immutable values only, so that a shallow copy can read ahead."""

    def __init__(self) -> None:
        self._failure: Candidate | None = None
        self._warning: Candidate | None = None
        self._outlived: Candidate | None = None
        self._nan: Candidate | None = None
        self._nan_steps = 0
        self._steps = 0  # lines of progress since the failure
        self._last_step = ""
        self._finished = self._resumed = self._interrupted = False
        self._traceback = Traceback()
        self._message = Message()

    @property
    def reads_every_line(self) -> bool:
        return bool(self._message.lines_left or self._traceback.lines_left)

    @property
    def awaits_progress(self) -> bool:
        return bool(self._failure or self._warning or self._outlived or self._nan or self._finished)

    @property
    def verdict(self) -> Candidate | None:
        failure = self._failure
        if self._nan and (not failure or self._nan_steps > 1 or failure.cause == "python_exception"):
            return self._nan
        return failure

    def read(self, line: Line) -> None:
        if not line.body and not line.is_progress:
            return
        message = self._message
        if message.end and (not message.lines_left or line.interrupts(message.rank)):
            message = self._message = Message()
        if self._traceback.lines_left:
            self._traceback = self._traceback._replace(lines_left=self._traceback.lines_left - 1)
        if _INTERRUPTED.search(line.body):  # by its own user, who needs no telling
            self._finished = self._interrupted = True
            self._traceback = Traceback()
        elif is_structure(line):
            retrying = (
                message.warns and message.lines_left == MESSAGE_LINES and CARRIES_ON.search(message.end)
            )
            self._traceback, self._message = self._traceback.then(line, bool(retrying)), Message()
        elif not self._reads_error(line):
            if _FINISHED.search(line.body) or _SAYS_FINISHED.search(line.body):
                self._finish(line)
            elif line.is_progress:
                self._progress(line)
            else:
                self._read_aside(line)

    def _reads_error(self, line: Line) -> bool:
        traceback = self._traceback
        raises = line.raises(traceback.lines_left > 0)
        if traceback.lines_left and not raises and is_source(line):
            return True
        message = Message() if raises else self._message
        sign, spans = _sign(line, raises, message)
        if not sign and not raises:
            return False
        # The rest of a wrapped line, as against the next line of a message or a new one.
        wrapped = spans or bool(sign and message.is_cut and not line.warns(False) and sign.weight == "says")
        if not sign:
            cut = traceback.met_a_cut_checkpoint(line)
            clue = Candidate(
                "checkpoint_corrupt" if cut else "python_exception", "raised", line.rank, line.body
            )
        else:
            clue = Candidate(
                sign.cause, sign.weight, line.rank, f"{message.end} {line.body}" if spans else line.body
            )
        if clue.rank is None:
            clue = clue._replace(rank=traceback.rank if raises else message.rank if spans else None)

        warns = line.warns(raises) or (raises and traceback.lines_left > 0 and traceback.survivable)
        often_survived = clue.cause == "driver_mismatch" or (wrapped and clue.cause == "cuda_oom")
        warns |= message.warns and (spans or message.raises or often_survived)
        warns &= raises or clue.weight not in ("kills", "stops", "exits")
        same_error = traceback.chained if raises else message.is_failure and (message.raises or spans)
        failure = self._failure
        if warns:
            self._warning = self._warning if clue.is_unnamed else clue
        elif failure and message.is_failure and wrapped and _completes(clue, failure, spans):
            self._failure = clue._replace(rank=failure.rank)
        else:
            self._extend_evidence(line)
            self._weigh(clue, same_error)
        if raises:
            self._traceback = traceback._replace(lines_left=0, announced=False, chained=False)
        is_failure = same_error or (self._failure is not None and self._failure.text == clue.text)
        raises |= message.raises
        self._message = Message(
            MESSAGE_LINES + 1, message.end if wrapped else "", clue.rank, raises, warns, is_failure
        )
        self._message = self._message.then(line)
        return True

    def _weigh(self, clue: Candidate, same_error: bool) -> None:
        old, outlived, warning = self._failure, self._outlived, self._warning
        is_news = self._traceback.from_the_top or clue.weight == "says"
        if self._interrupted and (not is_news or clue.cause in SYMPTOMS):
            return  # the wreckage of Ctrl-C, as against the failure of the next launch
        if old is None:
            if (
                self._finished
                and clue.weight in ("echoes", "stops", "exits")
                and "CANCELLED AT" not in clue.text
            ):
                return  # the noise of shutting down
            if outlived and (
                clue.weight == "exits" or (clue.cause in SYMPTOMS and outlived.rank is not None)
            ):
                clue = outlived
            elif warning and warning_explains(warning, clue):
                clue = warning
            self._failure, self._outlived = clue, None
        elif replaces(clue, old, same_error):
            witnessed = old.cause in SYMPTOMS and not same_error  # its rank only waited for the culprit
            self._failure = clue if clue.rank is not None or witnessed else clue._replace(rank=old.rank)
        elif old.rank is None and repeats(clue, old, same_error):
            self._failure = old._replace(rank=clue.rank)
        self._steps, self._last_step, self._resumed = 0, "", False

    def _extend_evidence(self, line: Line) -> None:
        """Advice needs the figures at the end of a wrapped out-of-memory message."""
        failure, message = self._failure, self._message
        if failure and failure.cause == "cuda_oom" and message.is_failure and not line.raises(False):
            goes_on = message.is_cut and not re.search(
                r"unallocated|in total|environment-variables", failure.text
            )
            if len(failure.text) < 1000 and (goes_on or re.search(r"iB\b|unallocated", line.body)):
                self._failure = failure._replace(text=f"{failure.text} {line.body}")

    def _progress(self, line: Line) -> None:
        self._message = Message()
        finite = line.loss_is_finite
        if finite:
            self._nan, self._nan_steps = None, 0
        elif finite is not None and not re.search(r"\b0%\|", line.text):
            self._nan = self._nan or Candidate("nan_loss", "says", None, line.body or line.text)
            self._nan_steps += 1
        if (step := line.step) == self._last_step:
            return  # a bar drawn again, or the same step from another rank
        self._steps, self._last_step = self._steps + 1, step
        if self._steps > self._stragglers(line):
            self._outlive()
            self._traceback = Traceback()
            self._finished, self._interrupted = self._finished and line.is_bar, False
        if self._steps > STRAGGLING_STEPS:
            self._outlived = None

    def _stragglers(self, line: Line) -> int:
        """How many lines of progress do not yet show that the job lives."""
        failure = self._failure
        if failure and failure.cause == "preempted" and not self._resumed:
            return STRAGGLING_STEPS
        # A dying process draws its bar once more or flushes a line, and the other ranks finish their step.
        has_peers = failure is not None and (failure.rank is not None or not failure.is_firm)
        return int(line.is_bar or self._traceback.from_the_top or has_peers)

    def _outlive(self) -> None:
        self._failure, self._outlived, self._warning = None, self._failure or self._outlived, None

    def _finish(self, line: Line) -> None:
        failure = self._failure
        if failure and failure.cause == "preempted" and not self._resumed:
            return  # it was told to stop, and did so in good order
        if (
            _FINISHED.search(line.body)
            or not failure
            or (failure.weight == "echoes" and not self._message.raises)
        ):
            self._finished = not failure or "exits successfully" not in line.body
            self._outlive()
            self._message = Message()

    def _read_aside(self, line: Line) -> None:
        """A line that is neither an error nor progress can still add to the error before it."""
        failure, message = self._failure, self._message
        self._resumed |= bool(_RESUMES.search(line.body))
        if failure and "local_rank" in failure.text and (ranks := _GLOBAL_RANK.search(line.body)):
            if failure.rank == int(ranks[2]) and failure.weight == "kills":
                self._failure = failure._replace(rank=int(ranks[1]))
        elif failure and message.is_failure:
            if (
                failure.rank is None
                and message.lines_left >= MESSAGE_LINES - 1
                and CARRIES_ON.search(line.body)
            ):
                self._outlive()
            else:
                self._extend_evidence(line)
        warns = line.warns(False)
        goes_on = message.raises or (message.is_cut and not warns)
        if not goes_on and not self._traceback.lines_left and is_alarming(squeeze(line.body)):
            self._message = Message(MESSAGE_LINES + 1, rank=line.rank, warns=warns).then(line)
        elif message.lines_left:
            self._message = message.then(line)


def _sign(line: Line, raises: bool, message: Message) -> tuple[Pattern | None, bool]:
    """The line's most telling sign, and whether that begins in the message before it."""
    text, before = squeeze(line.body), squeeze(message.end)
    own = find_sign(text, raises or message.raises or line.reports_an_error)
    joined = find_sign(before + text, message.raises or message.reports_an_error) if before else own
    spans = joined not in (None, own) and joined != find_sign(
        before, message.raises or message.reports_an_error
    )
    sign = joined if spans else own
    if sign and sign.weight == "raised" and not raises and (line.is_progress or line.warns(False)):
        return None, False
    return sign, spans


def _completes(clue: Candidate, failure: Candidate, spans: bool) -> bool:
    """Whether the rest of a wrapped line shows its start to have been misread."""
    if failure.cause == "python_exception":
        return clue.weight != "exits" and (spans or clue.cause != "preempted")
    return spans and clue.weight == "says" and clue.cause != failure.cause
