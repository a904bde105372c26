"""A run, as the training code holds it."""

import math
import mmap
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trainmon.client import allocator, exit_hooks, identity
from trainmon.client.batches import Batch, TimedBatches, look_until_closed
from trainmon.client.buffer import Call
from trainmon.client.clock import steady_time
from trainmon.client.exporter_client import ExporterClient
from trainmon.client.identity import amended
from trainmon.client.sender import Sender
from trainmon.client.values import take_all, take_count, take_step
from trainmon.client.warn import never_raise, reraise_if_users, warn_once
from trainmon.client.watcher import Watcher
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized
from trainmon.model.push_protocol import (
    MAX_LOG_DIRS,
    MAX_PHASE_LENGTH,
    MAX_STEP,
    MAX_TAG_LENGTH,
    PAUSED,
    Allocator,
    End,
)
from trainmon.model.tags import is_evaluation
from trainmon.sources.host.namespace import lineage

if TYPE_CHECKING:
    from trainmon.client.event_files import EventFiles

INSTALL_TENSORBOARD = 'pip install "trainmon[tensorboard]"'
ALLOCATOR_SECONDS = 5.0
MAX_ALERT_LENGTH = 900
EXCEPTION_GRACE_SECONDS = 5.0
EVENT_FILES_EXIT_SECONDS = 0.15
_new_call = tuple.__new__  # `Call(...)` would be a third of what `log` costs.
# Forks share this byte, so each epoch's new DataLoader workers do not warn again.
_warned_of_fork = mmap.mmap(-1, 1)


def disabled() -> bool:
    return os.environ.get("TRAINMON_DISABLED", "").strip().lower() not in ("", "0", "false", "no", "off")


class Run:
    """Made by `trainmon.init`. No method raises, and only the end waits."""

    # A pickled copy has these values.
    _sender: Sender | None = None
    _closing: Sender | None = None
    _phase = ""
    _waited = 0.0
    _forked = _resting = from_callback = False

    def __init__(
        self, name: str, rank: int, exporter: ExporterClient | None = None, **details: object
    ) -> None:
        """`details` are further fields of its pushes."""
        self.name = name
        self.rank = rank
        self.log_dir: Path | None = None  # Its event files are here.
        self._lock = threading.RLock()  # A signal handler may log.
        self._step: int | None = None
        self._given_steps = False
        self._samples: float | None = None
        self._tokens: float | None = None
        self._next_reading = 0.0
        self._exit: tuple[End, int | None] | None = None  # The process is leaving so, at that step.
        self._event_files: EventFiles | None = None
        if not disabled():
            self._start(exporter, details)

    @never_raise
    def _start(self, exporter: ExporterClient | None, details: dict[str, object]) -> None:
        from trainmon.client.gpus import own_gpus

        parent = os.environ.get("TRAINMON_PARENT", "")
        sender = Sender(
            exporter or ExporterClient(),
            self.name,
            rank=self.rank,
            parent=parent,
            job=identity.job_key(),
            **details,
        )
        sender.details.update(script=identity.script_key(sys.argv), setup=identity.setup(sys.argv))
        sender.details["lineage"] = lineage(os.getpid(), os.environ.get("TRAINMON_PARENT_PIDS", "").split())
        sender.details["sweep"] = identity.process_key(os.getpid())
        sender.watcher = None if exporter else Watcher.if_wanted(self.rank)
        sender.start()
        self._sender = sender
        exit_hooks.watch(self)
        threading.Thread(target=lambda: sender.details.setdefault("gpus", own_gpus()), daemon=True).start()

    @property
    def open(self) -> bool:
        return self._sender is not None

    @property
    def has_ended(self) -> bool:
        """Whether a notebook's cell has ended its training. It stays open for further cells."""
        return bool(self._sender and self._sender.standing_end)

    def log(
        self,
        values: Mapping[str, Any] | None = None,
        step: int | None = None,
        *,
        samples: Any = None,
        tokens: Any = None,
    ) -> None:
        """Report a step. `samples` and `tokens` are what this rank has done since the last call."""
        sender = self._sender
        if sender is None:
            if self._forked and not _warned_of_fork[0]:
                _warned_of_fork[0] = 1
                warn_once("forked", "log() in a forked child is ignored; call init() there to report from it")
            return
        try:
            taken = dict(values) if values is not None else {}
            if self._resting:
                sender = self._wake(sender, taken, step)
            for value in taken.values():
                if type(value) is not float:
                    taken = take_all(taken)
                    break
            with self._lock:
                if step is not None:
                    self._step, self._given_steps = (
                        step if type(step) is int and 0 <= step < 2**30 else take_step(step),
                        True,
                    )
                elif not (self._given_steps or self._phase):
                    self._step = 0 if self._step is None else self._step + 1
                late = None if samples is None and tokens is None else self._count(samples, tokens)
                now = steady_time()
                call = (self._step, now, taken, self._phase, (self._samples, self._tokens), late, None)
                sender.add(_new_call(Call, call))
            if now >= self._next_reading:
                self._next_reading = now + ALLOCATOR_SECONDS
                self._read_allocator(sender)
        except Exception as error:
            reraise_if_users(error)
            warn_once("bad call", f"log() skipped a call: {error}")

    def batches(self, batches: Iterable[Batch]) -> TimedBatches[Batch]:
        """Yield the same batches, and time the wait for each. Inside a phase, such as "eval", nothing is counted."""
        if isinstance(workers := getattr(batches, "num_workers", None), int) and not self._phase:
            self.update(config={"num_workers": workers})
        return TimedBatches(batches, self.add_wait)

    def add_wait(self, seconds: float) -> None:
        if (sender := self._sender) and not self._phase:
            self._waited = sender.details["data_wait"] = self._waited + seconds

    def _count(self, samples: Any, tokens: Any) -> tuple[Any, Any] | None:
        """Numbers are added up here, so that a dropped call loses none. Return the tensors."""
        if samples is not None and type(samples := take_count(samples)) is float:
            self._samples, samples = (self._samples or 0) + samples, None
        if tokens is not None and type(tokens := take_count(tokens)) is float:
            self._tokens, tokens = (self._tokens or 0) + tokens, None
        return None if samples is None and tokens is None else (samples, tokens)

    @never_raise
    def _read_allocator(self, sender: Sender) -> None:
        if sender.training_thread is None or threading.current_thread() is threading.main_thread():
            sender.training_thread = threading.get_ident()
        # Whoever runs a cell again knows that it starts afresh.
        sender.details["restartable"] = self._given_steps and bool(sender.details["parent"])
        if "world" not in sender.details and (world := identity.world_size()) > 1:
            sender.details["world"] = world
            threading.Thread(
                target=look_until_closed, args=(sender,), name="trainmon-looks", daemon=True
            ).start()
        if sender.training_thread == threading.get_ident() and (devices := allocator.devices_in_use()):
            readings = [reading[0] for device in devices if (reading := allocator.read_allocator(device))]
            uuids = [uuid for device in devices if (uuid := allocator.uuid_of(device))]
            self.set_device(uuids, min(readings, key=lambda each: each.capacity - each.peak, default=None))

    def set_device(self, uuids: list[str], memory: Allocator | None) -> None:
        if sender := self._sender:
            sender.details["memory"] = memory
            if uuids:
                sender.details["gpus"] = uuids

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Mark time in which no step is expected, such as "eval" or "checkpoint"."""
        outer = "" if self._resting else self._phase
        self.set_phase(name)
        try:
            yield
        finally:
            self.set_phase(outer)

    @never_raise
    def set_phase(self, name: str) -> None:
        """Do as `phase` does, where no `with` fits. "" and "train" go back to training."""
        name = (
            ""
            if name in ("train", "training")
            else str(name)[:MAX_PHASE_LENGTH].encode(errors="replace").decode()
        )
        self._resting = self._resting and self.has_ended
        if self._sender and name != self._phase:
            self._phase = self._sender.details["phase"] = name
            self.mark()

    @never_raise
    def rest(self, error: BaseException | None = None) -> None:
        """A notebook's cell is over, with this error. Nothing happens if the cell has not trained, or a thread does."""
        sender = self._sender
        if not sender or sender.training_thread not in (None, threading.get_ident()):
            return
        if self._resting and (sender.standing_end or not exit_hooks.would_have_logged(error, self)):
            return
        if isinstance(error, Exception):
            sender.standing_end = exit_hooks.end_of(error)
        elif _is_at_total(sender):
            sender.standing_end = End("finished")
        if not sender.standing_end:
            self.set_phase(PAUSED)
        self._resting = True

    def _wake(self, sender: Sender, values: Mapping[str, Any], step: int | None) -> Sender:
        """After an end, an evaluation still belongs to that training. Any other step is a new launch."""
        is_late = (step is not None and step == self._step) or (
            values and all(is_evaluation(str(tag)) for tag in values)
        )
        if sender.standing_end and is_late:
            return sender
        if sender.standing_end:
            self._sender = sender = sender.successor()
        self.set_phase("")
        return sender

    def mark(self, event: Finding | None = None) -> None:
        if sender := self._sender:
            with self._lock:
                sender.add(
                    Call(
                        self._step, steady_time(), {}, self._phase, (self._samples, self._tokens), None, event
                    )
                )

    @never_raise
    def alert(self, text: object, critical: bool = True) -> None:
        """Send a message of your own to the chats. One that is not `critical` is only recorded."""
        said = str(text).strip()[:MAX_ALERT_LENGTH].encode(errors="replace").decode()
        if said:
            self.mark(
                Finding("custom", "critical" if critical else "warning", self._step, Localized(said, said))
            )

    @never_raise
    def update(
        self,
        *,
        total_steps: float | None = None,
        config: object = None,
        tags: Iterable[str] | None = None,
        description: str | None = None,
        score: str | None = None,
        mode: str | None = None,
    ) -> None:
        """Add to what `init` was told."""
        if sender := self._sender:
            if total_steps is not None and 0 < total_steps < MAX_STEP:
                sender.details["total_steps"] = math.ceil(total_steps)
            if mode not in (None, "min", "max"):
                warn_once("bad mode", f'mode must be "min" or "max", so {mode!r:.40} is ignored')
                mode = None
            if score:
                sender.details.update(score=str(score)[:MAX_TAG_LENGTH], mode=mode)
            sender.about = amended(sender.about, config, tags, description)

    def prefer_score(self, score: str, mode: str | None) -> None:
        """Name the framework's own choice, unless the user has made one."""
        if self._sender and "score" not in self._sender.details:
            self.update(score=score, mode=mode)

    @never_raise
    def claim(self, directory: str | os.PathLike[str]) -> None:
        """Say that the log files in a directory are this run's, and no run of their own."""
        if sender := self._sender:
            claimed = [*sender.details.get("log_dirs", ()), os.path.realpath(directory)]
            sender.details["log_dirs"] = list(dict.fromkeys(claimed))[:MAX_LOG_DIRS]

    @never_raise
    def write_event_files(self, parent: str | os.PathLike[str]) -> None:
        if (sender := self._sender) and self.rank == 0:
            if find_spec("tensorboard") is None:
                warn_once(
                    "no extra",
                    f"log_dir= writes nothing until you run `{INSTALL_TENSORBOARD}`; training goes on",
                )
                return
            from trainmon.client.event_files import EventFiles

            self._event_files = files = EventFiles(Path(parent), lambda: sender.details.get("gpus", ()))
            self.log_dir, sender.listener = files.directory, files.add
            self.claim(files.directory)

    def finish(self, exit_code: int | None = 0) -> None:
        """Report the end, as a failure if `exit_code` is not 0. It waits for values on the GPU, and two seconds more at most."""
        error = sys.exc_info()[1]
        if exit_code:
            self.end(exit_hooks.end_of(error) if isinstance(error, Exception) else _failed(exit_code))
        elif error is None:  # `atexit` may call this after a crash.
            ended = exit_hooks.program_end(self._noted_exit()) if exit_hooks.is_exiting() else None
            self.end(ended or End("finished"))
        else:
            self._finish_unless_it_dies(error)

    @never_raise
    def _finish_unless_it_dies(self, error: BaseException) -> None:
        """In `finally:` the exception is about to end the process, and in `except:` it is not."""
        # An exit or a Ctrl-C says how the training ended, even if it is caught.
        self.note_exit(End("finished") if isinstance(error, Exception) else exit_hooks.end_of(error))
        timer = threading.Timer(EXCEPTION_GRACE_SECONDS, self.at_exit)
        timer.daemon = True
        timer.start()

    def end(self, end: End) -> None:
        if self._sender and self.from_callback and end.outcome == "finished":
            exit_hooks.corrections[:] = [self._sender.correct]
        self._close(end)
        self.wait()

    @never_raise
    def _close(self, end: End) -> None:
        with self._lock:
            sender, self._sender = self._sender, None
        exit_hooks.open_runs.discard(self)
        if sender:
            self._closing = sender
            sender.close(end)

    @never_raise
    def wait(self) -> None:
        """Wait for the end to be sent. The time counts from the end, so several runs share one wait."""
        sender, self._closing = self._closing, None
        if sender:
            sender.wait()
            if self._event_files:
                self._event_files.close(EVENT_FILES_EXIT_SECONDS)

    def note_exit(self, end: End) -> None:
        self._exit = (end, self._step)

    def at_exit(self) -> None:
        self.close_at_exit()
        self.wait()

    def close_at_exit(self, *, dropped: bool = False) -> None:
        if (sender := self._sender) is None:
            return
        # A run that was only dropped, as at the next `init` of a sweep, may have crashed with a caught error.
        done = _is_at_total(sender) or not ("total_steps" in sender.details or dropped)
        self._close(exit_hooks.program_end(self._noted_exit()) or End("finished" if done else "ended"))

    def _noted_exit(self) -> End | None:
        """An exit that was caught, so that training went on, is void."""
        return self._exit[0] if self._exit and self._exit[1] == self._step else None

    def disown(self) -> None:
        """Detach in a forked child, which has neither the sender's thread nor a right to end the run."""
        self._sender, self._forked, self._lock = None, True, threading.RLock()

    def __del__(self) -> None:
        """A run that nothing holds, as after the next `init` of a sweep, can make no more progress."""
        self.close_at_exit(dropped=True)
        self.wait()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.open:
            self.end(exit_hooks.end_of(error))

    def __reduce__(self) -> tuple[Any, ...]:
        """Frameworks pickle and copy whatever holds a run. The copy reports nothing."""
        return object.__new__, (Run,), {"name": self.name, "rank": self.rank, "_forked": True}


def _is_at_total(sender: Sender) -> bool:
    return bool((total := sender.details.get("total_steps")) and sender.furthest_step() >= total - 1)


def _failed(exit_code: int) -> End:
    return End("failed", diagnosis=Diagnosis(evidence=f"exit status {exit_code}"))
