"""`trainmon wait`: block until a run is over, and exit with its verdict."""

import sys
import time
from pathlib import Path

import click

from trainmon.cli.status import NO_SUCH_RUN, CannotTell, lookup_options, print_run
from trainmon.client.exporter_client import ExporterClient
from trainmon.model.errors import SourceError
from trainmon.model.finding import Localized
from trainmon.model.run import OUTCOMES
from trainmon.settings.options import Duration
from trainmon.terminal.lookup import Lookup, is_own

POLL_SECONDS = 1.0
APPEAR_SECONDS = 10.0  # A job that was started a moment ago has yet to report.
AWAY_SECONDS = 300.0  # An exporter may be restarting.
RESTART_SECONDS = 120.0  # `trainmon run --restarts` pauses for a minute at most.
UNWATCHED = Localized(
    "nothing is watching {!r}, so its end cannot be known", "没有程序在监控 {!r}，无法得知它何时结束"
)
TIMED_OUT = Localized("{!r} is not over yet", "{!r} 尚未结束")


@click.command()
@click.argument("run")
@click.option("--timeout", type=Duration(), help="Give up after this long, such as 12h.")
@lookup_options
def wait(
    run: str, timeout: float | None, as_json: bool, url: str, token: str | None, data_dir: Path, language: str
) -> None:
    """Wait for a run's end. Exit with 0 if it finished well, 1 if not, and 2 if that is unknown."""
    lookup = Lookup(ExporterClient(url).url, token, data_dir)
    began = last_live = time.monotonic()
    patience = APPEAR_SECONDS
    while True:
        try:
            runs, _ = lookup.find(run)
        except SourceError as error:
            raise CannotTell(str(error)) from None
        found, now = runs[0] if runs else None, time.monotonic()
        if found and not (is_own(found) or run.startswith(f"{found.user}/")) and now - began < APPEAR_SECONDS:
            pass  # A job of our own may be about to take that name.
        elif found and found.state in OUTCOMES:
            if not (found.may_restart and now - last_live < RESTART_SECONDS):
                print_run(found, language, as_json=as_json)
                sys.exit(0 if found.state == "finished" and found.health != "critical" else 1)
        elif found and found.watched:
            last_live, patience = now, AWAY_SECONDS
        elif now - last_live > patience:
            unknown = not found and patience == APPEAR_SECONDS
            raise CannotTell((NO_SUCH_RUN if unknown else UNWATCHED).in_language(language).format(run))
        if timeout and now - began > timeout:
            raise CannotTell(TIMED_OUT.in_language(language).format(run))
        time.sleep(POLL_SECONDS)
