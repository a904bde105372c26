"""The log directories of a trainer's trainings, and which of them are the present trial's."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence

from trainmon.client.clock import steady_time
from trainmon.client.warn import never_raise
from trainmon.detect.same_points import LossSample
from trainmon.jobs.logs import START_SLACK, JobLogs
from trainmon.model.push_protocol import MAX_EARLIER, MAX_LOG_DIRS, MAX_LOG_FILES
from trainmon.wrapper.programs import Program

FIRST_SEARCH_PAUSE, MAX_SEARCH_PAUSE = 0.5, 60.0
SEARCH_SECONDS = 1.0


class TrialLogs:
    def __init__(
        self, printed: LossSample, pids: Callable[[], list[int]], on_log_dir: Callable[[str], None]
    ) -> None:
        self.found: list[list[str]] = []  # Each training has its directories.
        self.index = 0  # The present trial has this one, once it is found.
        self._closed: set[int] = set()  # The trials that had these have reported their own ends.
        self._logs, self._pids, self._on_log_dir = JobLogs(printed), pids, on_log_dir
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._is_over = False
        # A search may meet a stuck disk, and the job's end must not wait for that.
        self._search = threading.Thread(target=self._keep_searching, name="logs", daemon=True)

    @property
    def are_written_on(self) -> bool:
        """Whether the trainer holds the present trial's files open, and no others."""
        held, own = self._logs.held_open, self.found[self.index : self.index + 1]
        return bool(held and own) and held <= {*own[0]}

    @property
    def saved_at(self) -> float:
        """Return a time just after the last writing. A file server's clock may be ahead of ours."""
        return min(self._logs.saved_at + START_SLACK, steady_time())

    def add(self, program: Program) -> None:
        self._logs.add_program(program.command, program.process.pid)
        if self._search.ident is None:
            self._search.start()

    def search(self, *, last: bool = False) -> None:
        """Search now, since a short training may have written its logs after the last look."""
        if self._search.is_alive() and not self._is_over:
            self._requests.put(done := threading.Event())
            done.wait(SEARCH_SECONDS)
        self._is_over |= last

    def close_trial(self) -> None:
        if self.index < len(self.found):
            self._closed.add(self.index)
            self.index += 1

    def details(self, consoles: Sequence[str]) -> dict[str, object]:
        """Return a push's fields. A trial with no directory of its own may write into the one before's again."""
        found, logs = self.found[: self.index + 1], self._logs
        run_paths, has_own = found[-1] if found else [], self.index < len(found)
        certain = [each for each in run_paths if not logs.is_guessed(each)]
        earlier = [each[0] for index, each in enumerate(found[: self.index]) if index not in self._closed]
        score, mode = logs.score
        return {
            "log_dirs": [*dict.fromkeys([*certain, *consoles])][:MAX_LOG_DIRS],
            "nearby_dirs": [each for each in run_paths if each not in certain][:MAX_LOG_DIRS],
            "own_since": dict.fromkeys(
                run_paths[:MAX_LOG_DIRS] if has_own and self.index else (), logs.since
            ),
            "earlier_trainings": {each: not logs.is_guessed(each) for each in earlier[-MAX_EARLIER:]},
            "log_files": [*logs.files][-MAX_LOG_FILES:],
            "job": str(self.index + 1) if has_own else "",
            "score": score,
            "mode": mode,
        }

    @never_raise
    def _keep_searching(self) -> None:
        watched: set[str] = set()
        pause = FIRST_SEARCH_PAUSE
        while True:
            done = threading.Event()
            with contextlib.suppress(queue.Empty):
                done = self._requests.get(timeout=pause)
            pause = min(1.2 * pause, MAX_SEARCH_PAUSE)
            if self._is_over:
                return
            found = self._logs.find(self._pids())
            for run_path in (each for run_paths in found for each in run_paths if each not in watched):
                watched.add(run_path)
                self._on_log_dir(self._logs.folder_of(run_path))
            self.found = found
            done.set()
