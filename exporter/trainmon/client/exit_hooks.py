"""How a process's runs end when nobody says so: at an exception, an exit or a fork."""

import atexit
import dis
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from functools import cache, wraps
from types import FrameType
from typing import Any, NoReturn, Protocol
from weakref import WeakSet

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.push_protocol import MAX_TEXT_LENGTH, End
from trainmon.model.secrets import mask

_CELL_FILE = re.compile(r'"[^"\n]*/ipykernel_\d+/\d+\.py"')  # No person knows a cell by this name.


class Resting(Protocol):
    def rest(self, error: BaseException | None) -> None: ...


def rest_between_cells(runs: Iterable[Resting]) -> None:
    """`runs` is read again after each cell."""

    def after_cell(result: Any) -> None:
        for run in list(runs):
            run.rest(getattr(result, "error_in_exec", None))

    ipython = sys.modules.get("IPython")
    if shell := ipython and ipython.get_ipython():
        shell.events.register("post_run_cell", after_cell)


def would_have_logged(error: BaseException | None, run: object) -> bool:
    """Whether the error has come out of code that names this run and `log`, as a training loop does."""
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        names = (*frame.f_code.co_names, *frame.f_code.co_varnames)
        named = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in names]
        if "log" in names and any(each is run or each is sys.modules["trainmon"] for each in named):
            return True
    return False


class OpenRun(Resting, Protocol):
    def note_exit(self, end: End) -> None: ...
    def close_at_exit(self) -> None: ...
    def wait(self) -> None: ...
    def disown(self) -> None: ...


open_runs: WeakSet[OpenRun] = WeakSet()
# These are the program's outermost frame, and any uncaught error from before the first run, such as a test's.
_program: FrameType | None = None
_earlier_error: BaseException | None = None
_last_exit: End | None = None
# The last trainer's finish stands only if the script does not crash after it, as in its last save.
corrections: list[Callable[[End], None]] = []


def end_of(error: BaseException | None) -> End:
    if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
        error = error.__context__
    if error is None or (isinstance(error, SystemExit) and not error.code):
        # Lightning answers SIGTERM with an exit that has no status.
        if type(error).__name__ == "SIGTERMException":
            return End("failed", diagnosis=Diagnosis("preempted", evidence="received SIGTERM"))
        return End("finished")
    if isinstance(error, KeyboardInterrupt):
        return End("ended", stopped_by="SIGINT")
    if isinstance(error, SystemExit):
        if error.__context__ and not isinstance(error.__context__, SystemExit):
            return end_of(error.__context__)  # It was `except Exception: sys.exit(1)`.
        said = f"exit status {error.code}" if isinstance(error.code, int) else str(error.code)
        return End("failed", diagnosis=Diagnosis(evidence=mask(said[:500])))
    lines = _CELL_FILE.sub('"cell.py"', "".join(traceback.format_exception(error))).splitlines()
    text = "".join(mask(line[:2000]) + "\n" for line in lines[-500:])
    return End("failed", text[-MAX_TEXT_LENGTH:])


def program_end(noted: End | None) -> End | None:
    """Return how the program has ended, if by an exception. `noted` is what `sys.exit` or `finish` said.

    Libraries such as rich replace `sys.excepthook`, but Python itself keeps an uncaught error in
    `sys.last_value`. It keeps nothing of a SystemExit, which shows only in a frame that never returned.
    """
    if not (_program and is_exiting()) or dis.opname[_program.f_code.co_code[_program.f_lasti]].startswith(
        "RETURN"
    ):
        return noted
    if (error := getattr(sys, "last_value", None)) is not _earlier_error:
        return end_of(error)
    return noted or End("ended")


def is_exiting() -> bool:
    """Whether the program has run to its end. An interactive session goes on."""
    return _program is not _outermost_frame() and not hasattr(sys, "ps1")


def watch(run: OpenRun) -> None:
    open_runs.add(run)
    corrections.clear()
    _install(os.getpid())


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


def _wrap_exit() -> None:
    leave = sys.exit

    @wraps(leave)
    def exit(status: str | int | None = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            error = SystemExit(status)
            error.__context__ = sys.exc_info()[1]
            _note(error)
        leave(status)

    sys.exit = exit


@cache
def _install(pid: int) -> None:
    """This runs once in each process. Signals are left alone, since a Python handler would delay a kill."""
    global _program, _earlier_error
    _program, _earlier_error = _outermost_frame(), getattr(sys, "last_value", None)
    os.register_at_fork(after_in_child=_disown)
    atexit.register(_at_exit)
    rest_between_cells(open_runs)
    # multiprocessing's children leave without running `atexit`.
    if (process := sys.modules.get("multiprocessing.process")) and process.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, exitpriority=0)


def _note(error: BaseException) -> None:
    global _last_exit
    if open_runs or corrections:
        _last_exit = end_of(error)
        for run in list(open_runs):
            run.note_exit(_last_exit)


def _at_exit() -> None:
    if error := sys.exc_info()[1]:
        _note(error)
    runs = list(open_runs)
    for run in runs:
        run.close_at_exit()
    for run in runs:
        run.wait()
    if corrections and program_end(None) and (end := program_end(_last_exit)) and end.outcome == "failed":
        corrections.pop()(end)


def _disown() -> None:
    corrections.clear()
    while open_runs:
        open_runs.pop().disown()


# `sys.exit(main())` looks the function up before `main` has called `init`, so this cannot wait for a run.
_wrap_exit()
