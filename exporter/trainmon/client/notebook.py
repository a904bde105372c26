"""Between a notebook's cells nothing trains, and that is no hang."""

import sys
from collections.abc import Iterable
from typing import Any, Protocol


class Resting(Protocol):
    def rest(self) -> None: ...


def rest_between_cells(runs: Iterable[Resting]) -> None:
    """`runs` is read anew after each cell."""

    def after_cell(result: Any) -> None:
        # After an error it is left to stall, which tells whoever has walked away.
        if not isinstance(getattr(result, "error_in_exec", None), Exception):
            for run in list(runs):
                run.rest()

    ipython = sys.modules.get("IPython")
    if shell := ipython and ipython.get_ipython():
        shell.events.register("post_run_cell", after_cell)
