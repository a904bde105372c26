"""The guard that a training loop holds."""

import itertools
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from trainmon.client import allocator, identity
from trainmon.client.allocator import devices_in_use
from trainmon.client.api import current_run
from trainmon.client.guard.escalation import Action, EscalationPolicy, Memory, MemoryWindow, Signs, Thresholds
from trainmon.client.guard.pieces import loss_counts, pieces_of, rows_of, shifts_labels, why_no_cut
from trainmon.client.identity import distributed
from trainmon.client.warn import reraise_if_users, say, warn_once
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized, Severity, join
from trainmon.model.push_protocol import GUARD_EXIT_STATUS, PAUSED, End

ADVICE = (
    Localized(
        "Next time use a smaller batch with more accumulation, or gradient checkpointing.",
        "下次请减小 batch 并增加梯度累积，或启用梯度检查点。",
    ),
)
NO_ROWS = "an unsplittable batch"
SAVED = Localized("Saved a checkpoint.", "已保存检查点。")
NOT_SAVED = Localized("No checkpoint could be saved, so it goes on.", "未能保存检查点，训练继续。")
STOPPED = Localized(
    "Its need is still growing. Saved a checkpoint and stopped.", "显存需求仍在增长。已保存检查点并停止训练。"
)
RESUMED = Localized("Resumed.", "已恢复训练。")
GAVE_UP = Localized("The other process is still there. Resumed anyway.", "其他进程仍未退出，已继续训练。")


def need(pressure: float, no_cut: str | None) -> Localized:
    level = Localized(
        f"The job needs {pressure:.0%} of the GPU memory that it can have.",
        f"任务已需要可用显存的 {pressure:.0%}。",
    )
    why = Localized(f"The batch cannot be cut safely ({no_cut}).", f"无法安全地拆分 batch（{no_cut}）。")
    return join(level, why if no_cut else None)


def cut(before: int, after: int) -> Localized:
    return Localized(
        f"Cut the micro-batch from {before} to {after}; the effective batch is the same.",
        f"已将 micro-batch 从 {before} 减为 {after}，等效 batch 不变。",
    )


def paused(seconds: float) -> Localized:
    return Localized(
        f"Paused for up to {seconds:g} s, while another process holds the memory.",
        f"其他进程占用了显存，已暂停，最长等待 {seconds:g} 秒。",
    )


def paused_for_signal(pid: int) -> Localized:
    return Localized(f"Paused until `kill -USR1 {pid}`.", f"已暂停，执行 `kill -USR1 {pid}` 后恢复。")


_meetings = itertools.count()


def largest(values: Sequence[float]) -> list[float]:
    """Return each value's maximum over all ranks. Each rank's training thread calls it on the same step."""
    group = distributed()
    if group is None:
        return [float(value) for value in values]
    torch, device = sys.modules["torch"], _device(group.get_backend_config())
    tensor = torch.tensor([float(value) for value in values], dtype=torch.float64, device=device)
    group.all_reduce(tensor, op=group.ReduceOp.MAX)
    return list(tensor.tolist())


def meet(timeout: float) -> bool:
    """Say that this rank is here, without a collective. Return whether all ranks came within `timeout` seconds."""
    group = distributed()
    if group is None:
        return True
    store = group.distributed_c10d._get_default_store()
    key = f"trainmon/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}"
    arrived, deadline = store.add(key, 1), time.monotonic() + timeout
    while arrived < group.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return bool(arrived >= group.get_world_size())


def _device(backends: str) -> str:
    """Choose a device that the group can reduce on. `backends` looks like "cpu:gloo,cuda:nccl"."""
    kinds = [each.partition(":")[0] for each in backends.split(",")]
    if "cpu" in kinds:
        return "cpu"
    # A job that never called `set_device` has GPU 0 as every rank's current one, which NCCL refuses.
    in_use = devices_in_use()
    return f"cuda:{in_use[0]}" if len(in_use) == 1 else kinds[0]


PAUSE_POLL_SECONDS = 1.0
PEER_SAVE_SECONDS = 300.0  # NCCL gives up on a collective after twice this.


class GuardStop(SystemExit):
    """It is not an `Exception`, so that the code after training does not publish a half-trained model."""

    def __init__(self) -> None:
        super().__init__(GUARD_EXIT_STATUS)


def read_cuda() -> Memory | None:
    """Return the fullest device's peak since the last call. It resets PyTorch's peak counter."""
    readings = []
    for device in allocator.devices_in_use():
        if reading := allocator.read_allocator(device):
            counts, outside = reading
            allocator.reset_peak(device)
            readings.append(Memory(counts.peak, counts.capacity, outside))
    return max(readings, key=lambda memory: memory.needed / memory.capacity, default=None)


class MemoryGuard:
    """Acts before a job runs out of GPU memory. See docs/guard.md."""

    def __init__(
        self,
        model: Any = None,
        *,
        save: Callable[[], object] | None = None,
        warn_at: float | None = 0.80,
        cut_at: float | None = 0.90,
        save_at: float | None = 0.95,
        stop: bool = True,
        pause_seconds: float = 600.0,
        always_pause: bool = False,
        force_cut: bool = False,
        every: int = 5,
        memory: Callable[[], Memory | None] = read_cuda,
    ) -> None:
        if every < 1:
            raise ValueError("`every` is a number of steps, from 1")
        self.pieces = 1
        self.save = save
        self._policy = EscalationPolicy(Thresholds(warn_at, cut_at, save_at), always_pause=always_pause)
        self._window = MemoryWindow(save_at)
        self._stop, self._pause_seconds, self._always_pause = stop, pause_seconds, always_pause
        self._cut_at, self._force_cut, self._every, self._memory = cut_at, force_cut, every, memory
        self._steps = self._step = self._rows = 0
        self._pressure = 0.0
        self._resume = self._unsplittable = False
        self.attach(model)

    def attach(self, model: Any, no_cut: str | None = None) -> None:
        """`no_cut` is a framework's reason why its batches cannot be split."""
        self._model = model
        if model is None:
            self._no_cut: str | None = no_cut or "no model was given"
            return
        self._shifted = shifts_labels(model)
        unsafe = why_no_cut(model, distributed=identity.distributed() is not None)
        # A user may know that the gradient survives a cut, but cannot make ranks that disagree go on.
        self._no_cut = (
            unsafe if unsafe and unsafe != "BatchNorm" else None if self._force_cut else unsafe or no_cut
        )

    def split(self, batch: Any, counts: Sequence[float] | None = None) -> Iterator[tuple[Any, float]]:
        """Yield the batch's pieces, each with the share by which to multiply its mean loss.

        `counts` gives each row's number of terms in that mean, where its labels do not tell.
        """
        rows = rows_of(batch)
        self._rows = max(self._rows, rows)
        if self.pieces == 1 or rows < 2:
            yield batch, 1.0
            return
        counts = loss_counts(batch, shifted=self._shifted) if counts is None else [*map(float, counts)]
        *early, last = pieces_of(batch, counts, self.pieces)
        with getattr(self._model, "no_sync", nullcontext)():  # Ranks may have different numbers of pieces.
            yield from early
        yield last

    def step(self, step: int | None = None, *, default_save: Callable[[], object] | None = None) -> None:
        """Call it on every rank after each optimizer step. It may save, pause, or raise `GuardStop`."""
        if action := self.decide(step):
            self.act(action, saved=self._save(self.save or default_save))

    def decide(self, step: int | None = None) -> Action | None:
        """Do the first half of `step`. Return an action that is to follow a checkpoint."""
        self._steps += 1
        self._step = self._steps if step is None else step
        if memory := self._read():
            self._window.add(memory)
        if self._steps % self._every:
            return None
        rows, self._rows = self._rows, 0
        unsplittable = bool(self._no_cut) or rows <= self.pieces
        signs = Signs(*largest(self._window.signs()._replace(unsplittable=unsplittable)))
        self._pressure, self._unsplittable = signs.pressure, bool(signs.unsplittable)
        action = self._policy.next_action(signs)
        if action == "warn":
            self._report(None)
        elif action == "cut":
            self.pieces *= 2
            self._window.forget()
            self._report(cut(math.ceil(2 * rows / self.pieces), math.ceil(rows / self.pieces)))
        elif action != "stop" or self._stop:
            return action
        return None

    def act(self, action: Action, *, saved: bool) -> None:
        """Do the second half of `step`."""
        if action == "pause":
            self._pause(SAVED if saved else None)
        elif action == "stop" and saved:
            self._report(STOPPED)
            if run := current_run():
                evidence = (
                    f"memory guard: stopped at step {self._step}, needing {self._pressure:.0%} of the GPU"
                )
                run.end(End("failed", diagnosis=Diagnosis("cuda_oom", evidence=evidence), action=STOPPED))
            raise GuardStop
        else:
            if action == "stop":  # With no checkpoint a stop would lose work, where running on may not.
                self._stop = False
            self._report(SAVED if saved else NOT_SAVED)

    def _read(self) -> Memory | None:
        """A rank whose reading fails still takes part in the agreement."""
        try:
            memory = self._memory()
            return memory if memory and memory.capacity > 0 else None
        except Exception as error:
            reraise_if_users(error)
            warn_once("guard reading", f"the memory guard cannot read the GPU: {error!r}")
            return None

    def _save(self, save: Callable[[], object] | None) -> bool:
        run, failed = current_run(), save is None
        try:
            if save:
                with run.phase("checkpoint") if run else nullcontext():
                    save()
        except Exception as error:
            reraise_if_users(error)
            say(f"the memory guard's checkpoint failed: {error!r}")
            # The other ranks may be waiting for this one inside the save. Going on would put it into another
            # collective, and the job would die of a timeout in place of this error.
            if not meet(PEER_SAVE_SECONDS):
                raise
            failed = True
        else:
            meet(0)
        return self.all_saved(not failed)

    def all_saved(self, saved: bool) -> bool:
        """This also holds back a rank that would exit while another is still writing."""
        return not largest([not saved])[0]

    def _pause(self, saved: Localized | None) -> None:
        run = current_run()
        with run.phase(PAUSED) if run else nullcontext():
            outcome = self._wait_for_signal(saved) if self._always_pause else self._wait_for_room(saved)
        self._report(outcome)

    def _wait_for_room(self, saved: Localized | None) -> Localized:
        self._report(join(saved, paused(self._pause_seconds)))
        deadline = time.monotonic() + self._pause_seconds
        while True:
            time.sleep(min(PAUSE_POLL_SECONDS, self._pause_seconds))
            signs = self._window.signs(self._read())
            self._pressure, crowded, late = largest(
                [signs.pressure, signs.crowded, time.monotonic() > deadline]
            )
            if not crowded:
                return RESUMED
            if late:
                self._window.accept_neighbours()
                return GAVE_UP

    def _wait_for_signal(self, saved: Localized | None) -> Localized:
        self._resume = False
        before = signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_resume", True))
        try:
            self._report(join(saved, paused_for_signal(os.getpid())), "critical")
            while not largest([self._resume])[0]:
                time.sleep(PAUSE_POLL_SECONDS / 5)
        finally:
            # By default a second signal would kill the job.
            signal.signal(signal.SIGUSR1, before or signal.SIG_IGN)
        self._window.forget()
        return RESUMED

    def _report(self, action: Localized | None, severity: Severity = "warning") -> None:
        if identity.rank() != 0:
            return
        wanted_a_cut = self._cut_at is not None and self._unsplittable and self.pieces == 1
        message = need(self._pressure, (self._no_cut or NO_ROWS) if wanted_a_cut else None)
        say(f"memory guard, step {self._step}: {join(message, action).en}")
        if run := current_run():
            run.mark(Finding("guard", severity, self._step, message, ADVICE, action=action))
