"""Tells the trainers among a command's programs, and gives each its own run and its own evidence.

A shell's exit status says nothing of `python train.py | tee log`. So a program is a trainer if a loss curve,
a training's logs or a client appear while it runs, and its own status is taken from the kernel.
"""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainmon.client.clock import steady_time
from trainmon.client.identity import short_hash
from trainmon.client.sender import Sender
from trainmon.detect.outcome import SHELL_SIGNALS, Evidence, outcome
from trainmon.model.diagnosis import Diagnosis
from trainmon.monitor.run.output import STRAGGLING_LOSSES
from trainmon.sources.printed.trials import failed_trial_in
from trainmon.wrapper.console import Console
from trainmon.wrapper.job import Job
from trainmon.wrapper.programs import Program, Programs
from trainmon.wrapper.training import Training

REPORT_SECONDS = 0.5
# A script that exits so soon after its trainer's crash may be restarted, which the message tells.
HOLD_SECONDS = 3.0
MAX_PAUSE = 600.0  # The next trial is awaited for twice the longest pause before, up to so many seconds.
LEFTOVER_SECONDS = 3.0  # What a command leaves running gets so long to show that it trains.
LAUNCHER_SECONDS = 10.0  # A program that ran for longer may have trained without printing.
MAX_FAILED = 100


def _sweep_key(sender: Sender, trainer: Program) -> str:
    return short_hash([sender.details.get("first_launcher") or sender.details["client"], trainer.script])


class Trainers:
    def __init__(
        self,
        job: Job,
        command: Sequence[str],
        first: Sender,
        new_sender: Callable[[Program, float], Sender],
        on_log_dir: Callable[[str], None],
        on_end: Callable[[Training, Evidence], None],
    ) -> None:
        """The `first` sender speaks for the command until it has a trainer. `on_end` is to close a training's sender."""
        self._job, self._new_sender, self._on_log_dir, self._on_end = job, new_sender, on_log_dir, on_end
        self._command, self._programs, self._console = command, Programs(job, command), job.reader.console
        self._by_console = {self._console: Training(self._console, on_log_dir)}
        self._by_console[self._console].sender = first
        self.open = [self._by_console[self._console]]  # These have a sender that is not closed.
        self._scripts: set[str] = set()  # These have trained.
        self._others: list[Program] = []  # These have exited, and have not trained.
        self._cut_short: deque[Training] = deque(maxlen=MAX_FAILED)  # These trials have not said why.
        self._reported_at = self._left_at = self._longest_pause = 0.0
        self._shell = 0  # It has started the latest trainer.
        self._has_failed = self._is_script_over = self._is_sweep = False
        self.is_stopping = False

    def wait(self) -> None:
        self._programs.wait(REPORT_SECONDS)

    def look(self) -> None:
        """Report what the job has done."""
        is_first_after_exit = not self._is_script_over and self._job.pid in self._job.statuses
        if is_first_after_exit:
            self._job.drain()
        self._take_exits()
        if is_first_after_exit:
            self._is_script_over, self._left_at = True, time.monotonic()
        for program in self._programs.started(orphans=is_first_after_exit):
            training = self._training_on(program.console)
            self._drop_copies(training)
            training.add(program)
            if training.trainers and program.script == training.trainers[0].script:
                training.trainers.append(program)
        if is_first_after_exit:
            self._take_exits()
        if time.monotonic() >= self._reported_at + 0.9 * REPORT_SECONDS:
            self._reported_at = time.monotonic()
            for training in self._trainings():
                self._follow(training, last=False)
            self._close_held()

    def background_trainer(self) -> Program | None:
        """Return a program that the command has left, if that trains or may be about to."""
        live = self._programs.live
        if trainers := [each for training in self.open for each in training.trainers if each in live]:
            return trainers[0]
        if self._scripts:
            return next((each for each in live if each.script in self._scripts), None)
        # A monitor is started before the trainer, and a trainer after the preparations.
        worked = [each for each in self._others if each.seconds > LAUNCHER_SECONDS]
        return next(
            (
                each
                for each in live
                if all(other.seen < each.seen and other.process.pid != self._job.pid for other in worked)
                and (each.console is self._console or not self._console.shows_progress())
            ),
            None,
        )

    @property
    def are_side_by_side(self) -> bool:
        live = self._programs.live
        others = {pid for each in self.open if each.receipt for pid in each.receipt.other_clients}
        has_workers = others and any(others.intersection(each.pids()[1:]) for each in live)
        return (
            len(self.open) > 1 or sum(each.script in self._scripts for each in live) > 1 or bool(has_workers)
        )

    @property
    def may_go_on(self) -> bool:
        """Whether what the command has left is still to show if it trains."""
        is_left = self._programs.live or self._programs.shells
        return bool(is_left) and time.monotonic() < self._left_at + LEFTOVER_SECONDS

    @property
    def is_between_trials(self) -> bool:
        """Whether the script only waits, as it has done before an earlier trainer."""
        patience = min(2 * self._longest_pause, MAX_PAUSE)
        return not self._programs.live and time.monotonic() < self._left_at + patience

    @property
    def has_script(self) -> bool:
        """Whether the shell that has started a trainer is still there, and so may start another."""
        return self._shell in self._programs.shells

    def conclude(self, status: int | None) -> list[tuple[Training, Evidence]]:
        """Return the open trainings with their evidence. The command has exited so, or is about to be ended."""
        self._job.drain()
        self._take_exits()
        for training in self._trainings():
            training.logs.search(last=True)
            self._follow(training, last=True)
            training.settings |= training.console.diagnoser.settings
        found = [(each, each.evidence or self._evidence_without_trainer(each)) for each in self.open]
        if status and not (found or self._has_failed) and self._others and _has_failed(self._others[-1]):
            self._report_apart(self._others[-1])
        for index, (training, _) in enumerate(found):
            training.is_followed = any(each.script == training.script for each, _ in found[index + 1 :])
        if found and status:
            found[-1:] = self._with_failed_script(*found[-1], status)
        return found

    def _with_failed_script(
        self, training: Training, seen: Evidence, status: int
    ) -> list[tuple[Training, Evidence]]:
        """The script has failed after its trainer, unless its status only sums up an earlier crash."""
        if seen.exit_status or (self._has_failed and (seen.exit_status == 0 or seen.end == "said")):
            return [(training, seen)]
        if not training.trainers or seen.exit_status is None:
            error = (seen.error if seen.exit_status is None else None) or self._console.error()
            return [(training, replace(seen, exit_status=status, error=error))]
        later = (each for each in self._others[-1:] if each.seen > training.trainers[0].seen)
        error = self._console.error() or next((each.error for each in later if _has_failed(each)), None)
        if 0 < status < SHELL_SIGNALS and not error:
            error = Diagnosis(evidence=f"the trainer exited with 0, and then its script with {status}")
        if not self._is_sweep:
            return [(training, replace(seen, exit_status=status, error=error))]
        script = Training(self._console, self._on_log_dir)  # The last trial is no worse for it, and may win.
        script.sender = self._new_sender(replace(training.trainers[0], command=self._command), steady_time())
        script.sender.console = self._console.masked_end
        return [(training, seen), (script, Evidence(exit_status=status, error=error))]

    def _training_on(self, console: Console) -> Training:
        if console not in self._by_console:
            self._by_console[console] = Training(console, self._on_log_dir)
        return self._by_console[console]

    def _trainings(self) -> list[Training]:
        """The command's own output comes last, since it may only repeat a file."""
        return sorted(self._by_console.values(), key=lambda each: each.console is self._console)

    def _drop_copies(self, training: Training) -> None:
        """After `python train.py > log`, the curve that `tail -f log` or `cat log` prints is no further training."""
        has_writer = training.trainers or any(each not in self._others for each in training.programs)
        is_written_elsewhere = self._scripts or len(self._by_console) > 1
        if is_written_elsewhere and training.console is self._console and not has_writer:
            self._job.reader.catch_up()
            self._console.forget_metrics()

    def _take_exits(self) -> None:
        if not (exited := self._programs.exited()):
            return
        if any(each.process.pid == self._job.pid for each in exited):
            self._job.drain()
        with self._job.reader.caught_up():
            for console in dict.fromkeys(each.console for each in exited):
                training = self._by_console[console]
                is_last = all(each.ended for each in training.trainers or training.programs)
                if is_last and (
                    training.trainers or console is not self._console or not self._programs.shells
                ):
                    training.logs.search(last=True)
                self._follow(training, last=is_last, has_exits=True)
                for program in (each for each in exited if each.console is console):
                    self._on_exit(training, program)

    def _follow(self, training: Training, *, last: bool, has_exits: bool = False) -> None:
        self._drop_copies(training)
        if training.has_later_logs(begun := len(training.logs.found)):
            self._job.reader.catch_up()  # What was printed before those began is the present trial's.
        with self._job.reader.paused():
            if training.console.awaits_report:
                self._job.reader.catch_up()
            step, training.batch = training.batch.step, training.console.take_metrics(last=last)
        self._look_behind_launchers(training, has_progress=training.batch.step != step)
        if not training.trainers and (trainer := self._trainer_of(training, ask=has_exits)):
            self._begin(training, trainer)
        consoles = [training.console] if training.trainers else self._by_console
        news = max((each.last_news or 0 for each in consoles), default=0)
        parts = [*training.batch.trainings()]
        if parts[-1].restart and training.is_printed:
            training.logs.search()  # The training before has written all its files by now.
        for part in parts:
            training.batch = part
            if training.begins_a_trial():
                # If we see an exit late, the script's next trainer has printed its first lines already.
                if last and part is parts[-1] and self._programs.has_unseen():
                    training.batch = training.reported
                    break
                if training.skips_trial():
                    continue
                # An error that ends the output is the new trial's, if that has printed a step.
                self._next_trial(training, training.caught_error(outlived=bool(part.step)))
            if part.restart and part is parts[-1] and not part.end and training.reported.step is None:
                # It is under way, so the newest directory is its own. Any before it have printed nothing.
                training.logs.index = max(training.logs.index, len(training.logs.found) - 1)
            training.report(news, self._job.output.own_files)
        if training.has_later_logs(begun):
            self._follow_logs(training, begun - 1)
        for held in (each for each in self.open if each.evidence and training.console is self._console):
            held.report(news, self._job.output.own_files)  # Its script goes on, as with an evaluation.

    def _next_trial(self, training: Training, error: Diagnosis | None) -> None:
        """One process trains again from scratch, so the training before has returned, or its error was caught."""
        training.name_logs(self._job.output.own_files)
        done, self._is_sweep = copy.copy(training), True
        done.batch, done.is_followed = training.reported, True
        seen = _as_trial(done, error)
        if seen.owes_steps and not seen.error:
            self._cut_short.append(done)
        self._on_end(done, seen)
        # The new trial may write into the same directory, where all that is older stays the last one's.
        training.sender = self._new_sender(
            training.trainers[0], max(training.moved_at, training.logs.saved_at)
        )
        self._give_sender(training, training.trainers[0])
        training.forget_steps()
        training.logs.close_trial()

    def _follow_logs(self, training: Training, index: int) -> None:
        """Unless the output shows the present trial's end, it may train on beside the next, told by its files alone."""
        error = training.caught_error() if training.may_be_cut else None
        if training.may_be_cut and (error or training.reported.end):
            self._next_trial(training, error)
        elif sender := training.sender:
            sender.send_now(REPORT_SECONDS)
            sender.details.update(total_steps=None, trained=False)
            training.forget_steps()
        training.logs.index = index
        training.name_logs(self._job.output.own_files)

    def _blame_earlier_trial(self, training: Training, program: Program) -> None:
        """If the trainer's error is that of an earlier trial, the last one has returned."""
        failed = failed_trial_in(training.console.recent().decode(errors="replace"))
        if not (failed and training.trial) or failed.items() <= training.trial.items():
            return
        training.evidence = _as_trial(training, None)
        if earlier := next((each for each in self._cut_short if failed.items() <= each.trial.items()), None):
            self._has_failed = True
            self._on_end(earlier, _evidence(program, earlier))
        else:
            self._report_apart(program)

    def _look_behind_launchers(self, training: Training, *, has_progress: bool) -> None:
        """If the output moves on while its program writes nothing, the trainer is one that the program has started."""
        receipt = training.receipt
        for program in [each for each in training.trainers if each.indirect and each.ended is None]:
            is_client = receipt and receipt.client_pid == program.process.pid
            is_launcher = program.is_silent() and has_progress and not is_client
            if is_launcher and (trainer := self._programs.look_behind(program)):
                training.programs.remove(program)
                training.add(trainer)
                self._begin(training, trainer)

    def _trainer_of(self, training: Training, *, ask: bool) -> Program | None:
        """Of several programs with one output, such as a monitor and a trainer, it is the one that has done most."""
        sender = self.open[-1].sender if self.open else None
        if ask and sender and not training.has_trained and self._programs.shells:
            sender.send_now(REPORT_SECONDS)  # A short job's client may have come since the last answer.
        programs = [each for each in training.programs if each not in self._others]
        programs = [each for each in programs if each.script in self._scripts] or programs
        clients = {pid for each in self.open if each.receipt for pid in each.receipt.client_pids}
        if own := [each for each in programs if clients and not clients.isdisjoint(each.pids())]:
            return own[0]
        if training.has_trained or 0 in clients:
            for program in programs if len(programs) > 1 else ():
                program.measure()
            return max(programs, key=lambda each: each.work, default=None)
        # With no sender, nobody would see it hang before its first step.
        late = (each for each in programs if each.seconds > LAUNCHER_SECONDS and each.ended is None)
        return None if self.open else next((each for each in late if each.script in self._scripts), None)

    def _begin(self, training: Training, trainer: Program) -> None:
        """Take the program for a trainer, and also earlier ones of its script that died before their first step."""
        self._scripts.add(trainer.script)
        self._shell = trainer.process.parent
        self._longest_pause = max(self._longest_pause, trainer.seen - (self._left_at or math.inf))
        trainer.indirect = trainer.process.may_delegate(had_children=trainer.had_children)
        training.trainers = [
            each for each in training.programs if each.script == trainer.script and each not in self._others
        ]
        self._report_early_deaths(trainer.script)
        self._give_sender(training, trainer)

    def _report_early_deaths(self, script: str) -> None:
        for early in [each for each in self._others if each.script == script and _has_failed(each)]:
            self._others.remove(early)
            self._report_apart(early)

    def _give_sender(self, training: Training, trainer: Program) -> None:
        if training.sender is None:
            if self.open and _is_free_for(self.open[-1], trainer):
                latest = self.open.pop()
                training.sender, latest.sender = latest.sender, None
            self.open.append(training)
            self._close_held()
        training.sender = training.sender or self._new_sender(trainer, trainer.began)
        training.sender.details.update(trainer.details, sweep=_sweep_key(training.sender, trainer))
        training.sender.console = training.console.masked_end

    def _report_apart(self, program: Program) -> None:
        training = Training(Console(), self._on_log_dir)
        training.trainers = [program]
        self._give_sender(training, program)
        self._close(training, _evidence(program))

    def _on_exit(self, training: Training, program: Program) -> None:
        status, console = program.process.status, training.console
        peers = [each for each in training.trainers if each is not program and each.ended is None]
        after = math.inf if peers else STRAGGLING_LOSSES if status else -1
        succeeded = replace(
            _progress(training, None), exit_status=status, indirect=program.indirect
        ).has_succeeded
        program.error = console.error(succeeded=succeeded, losses_after=-1 if status == 0 else after)
        if console is not self._console and status != 0:  # Its standard error may be the command's.
            program.error = program.error or self._console.error()
        if program not in training.trainers:
            self._others = [*self._others, program][-MAX_FAILED:]
            if program.script in self._scripts:
                self._report_early_deaths(program.script)
            if not (training.trainers or any(each.ended is None for each in training.programs)):
                self._next_on(training)
        elif peers:  # Their lines are mixed, but each has its own end.
            training.trainers.remove(program)
            training.is_shared = True
            self._give_sender(training, peers[0])
            if _has_failed(program):
                self._report_apart(program)
        elif training.evidence is None:
            training.evidence, training.ended = _evidence(program, training), time.monotonic()
            if status == 0 and training.trial and not training.batch.end:
                if (seen := _as_trial(training, console.take_caught_error())).error:
                    training.evidence = seen  # The sweep has survived its last trial's error.
            elif status and program.error:
                self._blame_earlier_trial(training, program)
            self._left_at = training.ended
            if training.sender:
                training.sender.details["trainer_exited"] = True
                training.sender.send_now(0)
            self._next_on(training)

    def _next_on(self, training: Training) -> None:
        console, live = training.console, [each for each in training.programs if each.ended is None]
        training.settings |= console.diagnoser.settings
        console.begin_next_program()
        if training.evidence or console is not self._console:
            self._by_console.pop(console, None)
            training.logs.search(last=True)
            if live or console is self._console:
                following = self._training_on(console)
                for program in live:
                    following.add(program)

    def _close_held(self) -> None:
        """The last training stays open, since its script may yet fail, or be restarted."""
        for training in [*self.open]:
            if (seen := training.evidence) and not self.is_stopping:
                is_due = outcome(seen) == "failed" and time.monotonic() > training.ended + HOLD_SECONDS
                # A script that only waits, as in `sleep infinity`, must not pass for a trainer that hangs.
                is_idle = training.receipt and training.receipt.quiet
                is_idle = is_idle and not (self._programs.live or self.is_between_trials)
                if len(self.open) > 1 or is_due or is_idle:
                    self._close(training, seen)

    def _close(self, training: Training, seen: Evidence) -> None:
        self.open.remove(training)
        self._has_failed |= outcome(seen) == "failed"
        training.is_followed = any(each.script == training.script for each in self.open)
        self._is_sweep |= training.is_followed
        self._on_end(training, seen)

    def _evidence_without_trainer(self, training: Training) -> Evidence:
        """Nothing has shown which program trained. It may be the last to start, or one that ran far longer."""
        if self._others and not training.has_trained:
            last = max(self._others, key=lambda each: each.seen)
            longest = max(self._others, key=lambda each: each.seconds)
            programs = [last, longest] if longest.seconds > 2 * last.seconds + 0.1 else [last]
            if longest.seconds < LAUNCHER_SECONDS:  # None has trained, so any script may have failed to.
                programs += [each for each in self._others if each.script.endswith(".py")]
            found = map(_evidence, programs)
            return max(found, key=lambda seen: (outcome(seen) == "failed", seen.exit_status is None))
        # The shell has done it all, or its program has lived too briefly to be seen.
        seen = _progress(training, self._console.error())
        has_crashed = seen.error and seen.error != self._console.error(succeeded=True)
        return seen if has_crashed or seen.owes_steps or training.trainers else replace(seen, exit_status=0)


def _is_free_for(training: Training, trainer: Program) -> bool:
    """Whether its sender has had no trainer, or only a program that has started this one and exited."""
    receipt = training.receipt
    if training.evidence and receipt and receipt.client_pid in trainer.pids():
        return True
    return not (training.trainers or training.has_trained)


def _progress(training: Training, error: Diagnosis | None) -> Evidence:
    batch = training.batch
    total = batch.plan.total_steps if batch.plan else None
    end = batch.end or ("reached" if training.console.diagnoser.ending == "completed" else None)
    return Evidence(error=error, end=end, step=batch.step, total=total, stride=batch.stride, quiet="left")


def _as_trial(training: Training, error: Diagnosis | None) -> Evidence:
    """Its process has gone on, so it has returned, unless it owes steps or has raised an error."""
    if training.has_failed and not (error or training.batch.step):  # A curve would show a NaN for itself.
        error = Diagnosis(evidence="Optuna says that the trial has failed")
    seen = _progress(training, error)
    return seen if seen.owes_steps or seen.error else replace(seen, end="said")


def _evidence(program: Program, training: Training | None = None) -> Evidence:
    seen = _progress(training, program.error) if training else Evidence(error=program.error, quiet="left")
    if seen.is_at_total and seen.error and seen.error.cause == "nan_loss" and program.process.status is None:
        seen = replace(seen, error=None)  # Its points show that, and it ends no job.
    return replace(seen, exit_status=program.process.status, indirect=program.indirect)


def _has_failed(program: Program) -> bool:
    return outcome(_evidence(program)) == "failed"
