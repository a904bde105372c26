"""Follows a log line by line, and keeps the error that best explains its end."""

import re

from trainmon.detect.console.causes import DECLARATIONS, SYMPTOMS
from trainmon.detect.console.clues import Clue, replaces, warning_explains
from trainmon.detect.console.lines import CARRIES_ON, Line
from trainmon.detect.console.signs import find_sign, is_alarming, squeeze

MESSAGE_LINES = 12  # how far one error's message can run on
TRACEBACK_LINES = 500
STRAGGLING_STEPS = 5  # what other ranks can still print after one has died
WRAP_CHARACTERS = 200

_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|^File \"[^\"]+\", line \d")
_CHAIN = re.compile(r"During handling of the above exception|was the direct cause of the following")
# Python prints the traceback that follows one of these, and carries on.
_SURVIVABLE = re.compile(
    r"Exception ignored|--- Logging error|Error in atexit|Exception in thread|in _run_finalizers|resource_tracker\.py"
)
# Said by a framework, unlike a job script's "Training finished", which follows a crash too.
FINISHED = re.compile(
    r"train_samples_per_second|Trainer\.fit` stopped|exits successfully|Training completed\. Do not|after training is done"
    r"|epochs completed in"
)
SAYS_FINISHED = re.compile(r"(?i)training (?:is |has )?(?:complete|finished|done)|finished training")
_INTERRUPTED = re.compile(r"^KeyboardInterrupt|got signal: 2\b")
_GLOBAL_RANK = re.compile(r"rank +: (\d{1,6}) \(local_rank: (\d{1,3})\)")


class Story:
    """Its fields hold immutable values only, so that a shallow copy can read ahead."""

    def __init__(self) -> None:
        self._failure: Clue | None = None
        self._warning: Clue | None = None
        self._outlived: Clue | None = None
        self._nan: Clue | None = None
        self._nan_steps = 0
        self._steps = 0  # lines of progress since the failure
        self._last_step = ""
        self._finished = False
        self._traceback_lines = 0  # left to wait for the exception of an open traceback
        self._traceback_rank: int | None = None
        self._survivable = False
        self._chained = False
        self._message_lines = 0  # left of the message being read
        self._message = ""  # its end so far
        self._message_raises = self._message_warns = self._message_is_failure = False

    @property
    def reads_every_line(self) -> bool:
        return bool(self._message_lines or self._traceback_lines)

    @property
    def awaits_progress(self) -> bool:
        return bool(self._failure or self._warning or self._outlived or self._nan or self._finished)

    @property
    def verdict(self) -> Clue | None:
        failure = self._failure
        if self._nan and (not failure or self._nan_steps > 1 or failure.cause == "python_exception"):
            return self._nan
        return failure

    def read(self, line: Line) -> None:
        if not line.body and not line.is_bar:
            return
        continues, in_traceback = self._message_lines > 0, self._traceback_lines > 0
        self._message_lines -= continues
        self._traceback_lines -= in_traceback
        if _INTERRUPTED.search(line.body):  # by its own user, who needs no telling
            self._finished, self._traceback_lines = True, 0
        elif self._reads_traceback(line) or self._reads_error(line, continues, in_traceback):
            return
        elif FINISHED.search(line.text) or SAYS_FINISHED.search(line.text):
            self._finish(line)
        elif line.is_progress and not (in_traceback and line.text[:1].isspace() and not line.is_bar):
            self._progress(line)
        else:
            self._read_aside(line, continues)

    def _reads_traceback(self, line: Line) -> bool:
        if _SURVIVABLE.search(line.text):
            self._survivable, self._traceback_lines = True, TRACEBACK_LINES
        elif _CHAIN.search(line.body):
            self._chained, self._survivable = True, self._message_warns
            self._traceback_lines = TRACEBACK_LINES
        elif _TRACEBACK.search(line.body):
            if not self._traceback_lines:
                self._survivable = self._message_lines > 0 and bool(CARRIES_ON.search(self._message))
                self._survivable &= self._message_warns
            self._traceback_lines = TRACEBACK_LINES
        else:
            return False
        self._message_lines = 0
        return True

    def _reads_error(self, line: Line, continues: bool, in_traceback: bool) -> bool:
        raises, text = line.raises(in_traceback), squeeze(line.body)
        if (
            in_traceback
            and not raises
            and re.search(r"\w\(|^raise |^f?[\"']| = ", line.body)
            and "  " in line.text
        ):
            return False  # source code
        in_message = continues and self._message_raises and not raises
        sign = find_sign(text, raises or in_message)
        wrapped = None
        if continues and not raises and not (sign and sign.weight == "says"):
            before = squeeze(self._message)
            wrapped = find_sign(before + text, in_message, ending_after=len(before))
        sign = wrapped or sign
        if sign and sign.weight == "raised" and not raises and (line.is_progress or line.warns(False)):
            return False
        if not sign and not raises:
            return False

        rank = line.rank
        if rank is None and (raises or wrapped):
            rank = self._traceback_rank
        shown = f"{self._message} {line.body}" if wrapped else line.body
        clue = (
            Clue(sign.cause, sign.weight, rank, shown)
            if sign
            else Clue("python_exception", "raised", rank, shown)
        )
        warns = line.warns(raises) and clue.weight not in ("kills", "stops", "exits")
        warns |= (raises and in_traceback and self._survivable) or (
            self._message_warns and bool(wrapped or in_message)
        )
        same_error = (in_message and self._message_is_failure) or (raises and self._chained)
        if warns:
            self._warning = self._warning if clue.is_unnamed else clue
        elif wrapped and self._message_is_failure and self._failure and self._failure.is_unnamed:
            self._failure = clue._replace(rank=self._failure.rank)
        else:
            self._weigh(clue, same_error)
        if raises:
            self._traceback_lines, self._chained, self._survivable = 0, False, False
        self._begin_message(line, raises or in_message, warns)
        self._message_is_failure = self._failure is not None and (self._failure.text == shown or same_error)
        return True

    def _begin_message(self, line: Line, raises: bool, warns: bool) -> None:
        self._message, self._message_lines = line.body[-WRAP_CHARACTERS:], MESSAGE_LINES
        self._message_raises, self._message_warns, self._message_is_failure = raises, warns, False

    def _weigh(self, clue: Clue, same_error: bool) -> None:
        old = self._failure
        if old is None:
            if self._finished and not clue.is_firm and clue.weight != "kills":
                return  # the noise of shutting down
            outlived, warning = self._outlived, self._warning
            if outlived and (
                clue.weight == "exits" or (clue.cause in SYMPTOMS and outlived.rank is not None)
            ):
                clue = outlived
            elif warning and warning_explains(warning, clue):
                clue = warning
            self._failure, self._outlived = clue, None
        elif replaces(clue, old, same_error):
            self._failure = (
                clue._replace(rank=old.rank) if clue.rank is None and _same_death(clue, old) else clue
            )
        elif old.rank is None and clue.cause == old.cause and (old.cause != "python_exception" or same_error):
            self._failure = old._replace(rank=clue.rank)
        self._steps, self._last_step = 0, ""

    def _progress(self, line: Line) -> None:
        self._message_lines = 0
        finite = line.loss_is_finite
        if finite:
            self._nan, self._nan_steps = None, 0
        elif finite is not None and not re.search(r"\b0%\|", line.text):
            self._nan = self._nan or Clue("nan_loss", "says", None, line.body or line.text.strip())
            self._nan_steps += 1
        step = line.step
        if step == self._last_step:
            return  # a bar drawn again, or the same step from another rank
        self._steps, self._last_step = self._steps + 1, step
        failure = self._failure
        # A dying process draws its bar once more, and the other ranks finish their step.
        doubtful = line.is_bar or (failure and (failure.rank is not None or not failure.is_firm))
        in_grace = failure and failure.cause == "preempted" and self._steps <= STRAGGLING_STEPS
        if (self._steps > 1 or not doubtful) and not in_grace:
            self._outlive()
            self._traceback_rank = None
            self._warning, self._traceback_lines, self._survivable, self._chained = None, 0, False, False
            self._finished &= line.is_bar
        if self._steps > STRAGGLING_STEPS:
            self._outlived = None

    def _outlive(self) -> None:
        self._failure, self._outlived = None, self._failure or self._outlived

    def _finish(self, line: Line) -> None:
        failure = self._failure
        if failure and failure.cause == "preempted":
            return  # it was told to stop, and did so in good order
        if (
            FINISHED.search(line.text)
            or not failure
            or (failure.weight == "echoes" and not self._message_raises)
        ):
            self._finished = not failure or "exits successfully" not in line.text
            self._outlive()
            self._warning, self._message_lines = None, 0

    def _read_aside(self, line: Line, continues: bool) -> None:
        """A line that is neither an error nor progress can still add to the error before it."""
        failure = self._failure
        if "terminated with the following" in line.text:
            self._traceback_rank = line.rank
        if failure and failure.weight == "kills" and (ranks := _GLOBAL_RANK.search(line.body)):
            if failure.rank == int(ranks[2]) and "local_rank" in failure.text:
                self._failure = failure._replace(rank=int(ranks[1]))
        elif failure and continues and self._message_is_failure:
            if (
                failure.rank is None
                and self._message_lines >= MESSAGE_LINES - 2
                and CARRIES_ON.search(line.body)
            ):
                self._outlive()
            elif failure.cause == "cuda_oom" and re.search(r"iB\b|unallocated", line.body):
                self._failure = failure._replace(text=f"{failure.text} {line.body}")
        if (
            not self._traceback_lines
            and not (continues and self._message_raises)
            and is_alarming(squeeze(line.body))
        ):
            self._begin_message(line, False, line.warns(False))
        elif continues:
            self._message = f"{self._message} {line.body}"[-WRAP_CHARACTERS:]


def _same_death(new: Clue, old: Clue) -> bool:
    """Whether the new clue tells more of the same process, and not of another that it waited for."""
    return old.cause not in SYMPTOMS and DECLARATIONS[new.cause].has_rank
