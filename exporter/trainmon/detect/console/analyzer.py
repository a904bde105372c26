"""A state machine that reads a log line by line, and keeps the error that best explains its end.

`_failure` is the best error since the job last showed that it is alive. The first error stays, unless
`replaces` prefers a later one or the rest of a wrapped line corrects it. Enough progress, a recovery phrase
or the end of training moves it to `_survived`; the two are never both set. `_survived` is dropped after
more than `STRAGGLING_STEPS` steps without an error. Neither `_survived` nor `_warning` is ever the verdict:
each becomes `_failure` only if it explains the next error. `outlived` is the last error that progress has
followed, for a caller who knows that the progress was another process's. `_nan` is tracked apart. It is set
exactly while `_nan_steps` is positive, and a finite loss clears both. `_message` and `_traceback` hold the
context of the previous lines; while `reads_every_line`, the caller must pass every line. At other times it
may hold back lines that change nothing else, and pass the last of them to `read_context` before the next that
does. Every field holds an immutable value, so a shallow copy can read ahead without changing the original.
"""

import re
from typing import Literal, NamedTuple

from trainmon.detect.console.candidates import Candidate, repeats, replaces, warning_explains
from trainmon.detect.console.causes import SYMPTOMS
from trainmon.detect.console.lines import RECOVERY_PHRASE, Line
from trainmon.detect.console.patterns import Pattern, find_pattern, has_keyword, squeeze
from trainmon.detect.console.tracebacks import Traceback, is_source, is_structure
from trainmon.model.secrets import mask

MESSAGE_LINES = 12  # One error's message can span this many lines.
MESSAGE_CHARACTERS = 240
STRAGGLING_STEPS = 5  # A job that is already dying can still print this many steps.

Ending = Literal["completed", "interrupted"]

# A framework prints these. A job script's "Training finished" is weaker, since it follows a crash too.
_FRAMEWORK_FINISHED = re.compile(
    r"^\{'train_runtime|train_samples_per_second|Trainer\.fit` stopped|exits successfully|Training completed\. Do not"
    r"|after training is done|epochs completed in"
)
_SCRIPT_FINISHED = re.compile(r"(?i)training (?:is |has )?(?:complete|finished|done)|finished training")
_RESUMES = re.compile(r"(?i)resum(?:ing|ed)|restor(?:ing|ed)|continuing training")
_INTERRUPTED = re.compile(
    r"^(?:\w+Error: )?KeyboardInterrupt|(?:Detected |- )Keyboard ?[Ii]nterrupt|got signal: 2\b"
)
_GLOBAL_RANK = re.compile(r"rank +: (\d{1,6}) \(local_rank: (\d{1,3})\)")
# Every line that the five expressions above match holds one of these, in lower case.
MARKER_WORDS = (
    *("train", "exits successfully", "epochs completed", "resum", "restor"),
    *("keyboard", "got signal", "local_rank"),
)


def changes_state(line: Line) -> bool:
    """Return whether the line can change the analyzer's state although it is no error and no traceback."""
    markers = (_FRAMEWORK_FINISHED, _SCRIPT_FINISHED, _RESUMES, _INTERRUPTED, _GLOBAL_RANK)
    return any(each.search(line.body) for each in markers)


class Message(NamedTuple):
    """An error or a warning, which may continue over the next lines."""

    lines_left: int = 0
    end: str = ""  # This is the tail of its text so far.
    rank: int | None = None
    raises: bool = False
    warns: bool = False
    is_failure: bool = False
    reports_an_error: bool = False
    is_wrapped: bool = False  # Its last line looks wrapped.

    def then(self, line: Line) -> "Message":
        end = f"{self.end} {line.body}"
        if len(end) > MESSAGE_CHARACTERS:
            # Mask first: this may become evidence, and truncation could separate a secret from its name.
            end = mask(end)[-MESSAGE_CHARACTERS:]
        following = self._replace(lines_left=self.lines_left - 1, end=end)
        return following._replace(is_wrapped=line.looks_wrapped, reports_an_error=line.reports_an_error)


class LogAnalyzer:
    def __init__(self) -> None:
        self._failure: Candidate | None = None
        self._warning: Candidate | None = None
        self._survived: Candidate | None = None
        self._nan: Candidate | None = None
        self._nan_steps = 0
        self.outlived: Candidate | None = None
        self.losses_since = 0  # The losses printed since that error, counted only up to a few.
        self._position = 0
        self._steps = 0  # This counts the steps printed since the last error.
        self._last_step = ""
        self._finished = self._resumed = self._interrupted = False
        # After a framework's end, this counts down the losses that would show another training.
        self._completed = 0
        self._traceback = Traceback()
        self._message = Message()

    @property
    def reads_every_line(self) -> bool:
        message = self._message
        in_an_error = message.lines_left and (
            message.raises or message.is_failure or message.reports_an_error
        )
        return bool(in_an_error or self._traceback.lines_left)

    @property
    def awaits_progress(self) -> bool:
        pending = self._failure or self._warning or self._survived or self._nan
        counting = self.outlived and self.losses_since <= STRAGGLING_STEPS
        return bool(pending or counting or self._finished or self._completed)

    @property
    def verdict(self) -> Candidate | None:
        failure = self._failure
        if not (self._nan and failure) or failure.cause == "nan_loss":
            return self._nan or failure
        # A job that has gone on for long with a NaN loss has died of something else.
        may_follow = failure.cause == "python_exception" or (
            failure.cause == "cuda_assert" and self._nan_steps > 1
        )
        return self._nan if may_follow and self._nan_steps <= STRAGGLING_STEPS else failure

    @property
    def last_error(self) -> Candidate | None:
        return self._failure or self.outlived

    @property
    def has_failed(self) -> bool:
        """Whether the log ends in an error, for which the verdict may blame a NaN loss."""
        return self._failure is not None

    @property
    def ending(self) -> Ending | None:
        """How the log ends, if with no error."""
        if self._failure:
            return None
        return "interrupted" if self._interrupted else "completed" if self._completed else None

    @property
    def lasting_nan(self) -> Candidate | None:
        """The first NaN of the losses that the log ends with, if several are."""
        return self._nan if self._nan_steps > 1 else None

    @property
    def positions(self) -> set[int]:
        """The positions of the lines that are the verdict, or may yet become it."""
        kept = (self._failure, self._warning, self._survived, self._nan, self.outlived)
        return {each.position for each in kept if each}

    def forget_message(self) -> None:
        self._message = Message()

    def read_context(self, line: Line) -> None:
        """Read a line that is known to be no error and no marker, which spares the search for phrases."""
        if line.is_progress:
            self._progress(line)
        elif line.body:
            self._end_message_before(line)
            self._follow_message(line)

    def read(self, line: Line, position: int = 0) -> None:
        self._position = position
        if not line.body and not line.is_progress:
            return
        self._end_message_before(line)
        message = self._message
        if self._traceback.lines_left:
            self._traceback = self._traceback._replace(lines_left=self._traceback.lines_left - 1)
        if _INTERRUPTED.search(line.body):  # The user pressed Ctrl-C, which is no failure.
            self._finished, self._interrupted, self._completed = True, True, 0
            self._traceback = Traceback()
            if self._failure and self._failure.never_started:
                self._failure = None  # What was interrupted is a later launch, appended to the same log.
        elif is_structure(line):
            retrying = (
                message.warns and message.lines_left == MESSAGE_LINES and RECOVERY_PHRASE.search(message.end)
            )
            self._traceback, self._message = self._traceback.then(line, bool(retrying)), Message()
        elif not self._reads_error(line):
            if _FRAMEWORK_FINISHED.search(line.body) or _SCRIPT_FINISHED.search(line.body):
                self._finish(line)
            elif line.is_progress:
                self._progress(line)
            else:
                self._read_other(line)

    def _end_message_before(self, line: Line) -> None:
        message = self._message
        if message.end and (not message.lines_left or line.interrupts(message.rank)):
            self._message = Message()

    def _reads_error(self, line: Line) -> bool:
        traceback = self._traceback
        raises = line.raises(traceback.lines_left > 0)
        if traceback.lines_left and not raises and is_source(line):
            return True
        if line.is_sample and not raises:
            return False
        message = Message() if raises else self._message
        pattern, spans = _best_pattern(line, raises, message)
        if not pattern and not raises:
            return False
        # `wrapped` means that this is the rest of a wrapped line, not a message's next line or a new message.
        wrapped = spans or bool(
            pattern and message.is_wrapped and not line.warns(False) and pattern.weight == "message"
        )
        if not pattern:
            truncated = traceback.is_truncated_checkpoint(line)
            candidate = Candidate(
                "checkpoint_corrupt" if truncated else "python_exception", "exception", line.rank, line.body
            )
        else:
            candidate = Candidate(
                pattern.cause, pattern.weight, line.rank, f"{message.end} {line.body}" if spans else line.body
            )
        candidate = candidate._replace(position=self._position)
        if candidate.rank is None:
            candidate = candidate._replace(rank=traceback.rank if raises else message.rank if spans else None)

        warns = line.warns(raises) or (raises and traceback.lines_left > 0 and traceback.survivable)
        often_survived = candidate.cause == "driver_mismatch" or (wrapped and candidate.cause == "cuda_oom")
        if message.warns and (spans or message.raises or often_survived):
            warns = True
        if not raises and candidate.weight in ("fatal_signal", "stop_signal", "exit_code"):
            warns = False
        same_error = traceback.chained if raises else message.is_failure and (message.raises or spans)
        failure = self._failure
        if warns:
            if not candidate.is_generic:
                self._warning = candidate
        elif failure and message.is_failure and wrapped and _completes(candidate, failure, spans):
            self._failure = candidate._replace(rank=failure.rank)
        else:
            self._extend_evidence(line)
            self._consider(candidate, same_error)
        if raises:
            self._traceback = traceback._replace(lines_left=0, announced=False, chained=False)
        is_failure = same_error or (self._failure is not None and self._failure.text == candidate.text)
        raises = raises or message.raises
        self._message = Message(
            MESSAGE_LINES + 1, message.end if wrapped else "", candidate.rank, raises, warns, is_failure
        )
        self._message = self._message.then(line)
        return True

    def _consider(self, candidate: Candidate, same_error: bool) -> None:
        old, survived, warning = self._failure, self._survived, self._warning
        is_new_error = self._traceback.from_the_top or candidate.weight == "message"
        if self._interrupted and (not is_new_error or candidate.cause in SYMPTOMS):
            return  # This error follows from Ctrl-C, and is not a failure of the next launch.
        if old is None:
            if (
                self._finished
                and candidate.weight in ("secondary", "stop_signal", "exit_code")
                and "CANCELLED AT" not in candidate.text
            ):
                return  # Such errors are normal during shutdown.
            if survived and (
                candidate.weight == "exit_code" or (candidate.cause in SYMPTOMS and survived.rank is not None)
            ):
                candidate = survived
            elif warning and warning_explains(warning, candidate):
                candidate = warning
            self._failure, self._survived = candidate, None
        elif replaces(candidate, old, same_error):
            was_waiting = old.cause in SYMPTOMS and not same_error  # Its rank only waited for the culprit.
            self._failure = (
                candidate if candidate.rank is not None or was_waiting else candidate._replace(rank=old.rank)
            )
        elif old.rank is None and repeats(candidate, old, same_error):
            self._failure = old._replace(rank=candidate.rank)
        self._steps, self._last_step, self._resumed = 0, "", False

    def _extend_evidence(self, line: Line) -> None:
        """Append the rest of a wrapped out-of-memory message, since the advice needs its figures."""
        failure, message = self._failure, self._message
        if failure and failure.cause == "cuda_oom" and message.is_failure and not line.raises(False):
            continues = message.is_wrapped and not re.search(
                r"unallocated|in total|environment-variables", failure.text
            )
            if len(failure.text) < 1000 and (continues or re.search(r"iB\b|unallocated", line.body)):
                self._failure = failure._replace(text=f"{failure.text} {line.body}")

    def _progress(self, line: Line) -> None:
        self._message = Message()
        finite = line.loss_is_finite
        if finite:
            self._nan, self._nan_steps = None, 0
        elif finite is not None and not re.search(r"\b0%\|", line.text):
            self._nan = self._nan or Candidate(
                "nan_loss", "message", None, line.body or line.text, self._position
            )
            self._nan_steps += 1
        if (step := line.step) == self._last_step:
            return  # This is a redrawn bar, or the same step from another rank.
        self._steps, self._last_step = self._steps + 1, step
        if self._completed and finite is not None:
            self._completed -= 1
        self.losses_since += finite is not None
        if self._steps > self._stragglers(line):
            if self._failure:
                self.outlived, self.losses_since = self._failure, int(finite is not None)
            self._mark_survived()
            self._traceback = Traceback()
            self._finished, self._interrupted = self._finished and line.is_bar, False
        if self._steps > STRAGGLING_STEPS:
            self._survived = None

    def _stragglers(self, line: Line) -> int:
        """Return how many steps can follow an error without proving that the job is alive."""
        failure = self._failure
        if failure and failure.cause == "preempted" and not self._resumed:
            return STRAGGLING_STEPS
        # A dying process draws its bar once more or flushes a line, and the other ranks finish their step.
        has_peers = failure is not None and (failure.rank is not None or not failure.is_definite)
        return int(line.is_bar or self._traceback.from_the_top or has_peers)

    def _mark_survived(self) -> None:
        self._failure, self._survived, self._warning = None, self._failure or self._survived, None

    def _finish(self, line: Line) -> None:
        failure = self._failure
        if failure and failure.cause == "preempted" and not self._resumed:
            return  # The job was asked to stop, and shut down cleanly.
        if (
            _FRAMEWORK_FINISHED.search(line.body)
            or not failure
            or (failure.weight == "secondary" and not self._message.raises)
        ):
            if _FRAMEWORK_FINISHED.search(line.body):
                self._completed = STRAGGLING_STEPS
            self._finished = not failure or "exits successfully" not in line.body
            self._mark_survived()
            self._message = Message()

    def _read_other(self, line: Line) -> None:
        """Read a line that is neither an error nor progress. It can still add to the error before it."""
        failure, message = self._failure, self._message
        if _RESUMES.search(line.body):
            self._resumed = True
        if failure and "local_rank" in failure.text and (ranks := _GLOBAL_RANK.search(line.body)):
            if failure.rank == int(ranks[2]) and failure.weight == "fatal_signal":
                self._failure = failure._replace(rank=int(ranks[1]))
        elif failure and message.is_failure:
            if (
                failure.rank is None
                and message.lines_left >= MESSAGE_LINES - 1
                and RECOVERY_PHRASE.search(line.body)
            ):
                self._mark_survived()
            else:
                self._extend_evidence(line)
        self._follow_message(line)

    def _follow_message(self, line: Line) -> None:
        message, warns = self._message, line.warns(False)
        continues = message.raises or (message.is_wrapped and not warns)
        if not continues and not self._traceback.lines_left and has_keyword(squeeze(line.body)):
            self._message = Message(MESSAGE_LINES + 1, rank=line.rank, warns=warns).then(line)
        elif message.lines_left:
            self._message = message.then(line)


def _best_pattern(line: Line, raises: bool, message: Message) -> tuple[Pattern | None, bool]:
    """Return the line's strongest pattern, and whether the match begins in the preceding message."""
    text, before = squeeze(line.body), squeeze(message.end)
    own = find_pattern(text, raises or message.raises or line.reports_an_error)
    joined = find_pattern(before + text, message.raises or message.reports_an_error) if before else own
    spans = joined not in (None, own) and joined != find_pattern(
        before, message.raises or message.reports_an_error
    )
    pattern = joined if spans else own
    if pattern and pattern.weight == "exception" and not raises and (line.is_progress or line.warns(False)):
        return None, False
    return pattern, spans


def _completes(candidate: Candidate, failure: Candidate, spans: bool) -> bool:
    """Return whether the rest of a wrapped line shows that its start was misread."""
    if failure.cause == "python_exception":
        return candidate.weight != "exit_code" and (spans or candidate.cause != "preempted")
    return spans and candidate.weight == "message" and candidate.cause != failure.cause
