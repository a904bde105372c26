"""How a process's runs end when nobody says so: at an exception, an exit or a fork."""

import atexit
import os
import sys
import threading
import traceback
from functools import cache, wraps
from types import TracebackType
from typing import NoReturn, Protocol
from weakref import WeakSet

from trainmon.client.notebook import Resting, rest_between_cells
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.push_protocol import MAX_TEXT_LENGTH, End
from trainmon.model.secrets import mask


class Open(Resting, Protocol):
    def note_exit(self, end: End) -> None: ...
    def close_unasked(self) -> None: ...
    def wait(self) -> None: ...
    def disown(self) -> None: ...


open_runs: WeakSet[Open] = WeakSet()


def end_of(error: BaseException | None) -> End:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        # Lightning answers SIGTERM with an exit that has no status.
        if type(error).__name__ == "SIGTERMException":
            return End("failed", diagnosis=Diagnosis("preempted", evidence="received SIGTERM"))
        return End("finished")
    if isinstance(error, KeyboardInterrupt):
        return End("ended")
    if isinstance(error, SystemExit):
        if error.__context__ and not isinstance(error.__context__, SystemExit):
            return end_of(error.__context__)  # `except Exception: sys.exit(1)`
        said = f"exit status {error.code}" if isinstance(error.code, int) else str(error.code)
        return End("failed", diagnosis=Diagnosis(evidence=mask(said[:500])))
    lines = "".join(traceback.format_exception(error)).splitlines()
    text = "".join(mask(line[:2000]) + "\n" for line in lines[-500:])
    return End("failed", text[-MAX_TEXT_LENGTH:])


def watch(run: Open) -> None:
    open_runs.add(run)
    _install(os.getpid())


@cache
def _install(pid: int) -> None:
    """Once in each process. Signals are left alone: a Python handler would delay a kill."""
    report, leave = sys.excepthook, sys.exit

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not hasattr(sys, "ps1"):  # an interactive session goes on
            _note(error)
        report(kind, error, trace)

    @wraps(leave)
    def exit(status: str | int | None = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            error = SystemExit(status)
            error.__context__ = sys.exc_info()[1]
            _note(error)
        leave(status)

    sys.excepthook, sys.exit = excepthook, exit
    os.register_at_fork(after_in_child=_disown)
    atexit.register(_at_exit)
    rest_between_cells(open_runs)
    # multiprocessing's children leave without running `atexit`.
    if (process := sys.modules.get("multiprocessing.process")) and process.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, exitpriority=0)


def _note(error: BaseException) -> None:
    for run in list(open_runs):
        run.note_exit(end_of(error))


def _at_exit() -> None:
    if error := sys.exc_info()[1]:
        _note(error)
    runs = list(open_runs)
    for run in runs:
        run.close_unasked()
    for run in runs:
        run.wait()


def _disown() -> None:
    while open_runs:
        open_runs.pop().disown()
