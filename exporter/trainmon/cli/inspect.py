"""`trainmon inspect`: what trainmon makes of a log directory or file."""

import json
from pathlib import Path
from typing import Any

import click

from trainmon.backfill.replay import replay
from trainmon.model.tags import TagRules
from trainmon.monitor.options import Options
from trainmon.settings.options import LANGUAGE_OPTION, reading_options
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.single_file import SingleFile
from trainmon.web.api.run_json import loss_note, raw_scalars, run_json, summary_json


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@LANGUAGE_OPTION
@reading_options
def inspect(
    path: Path, as_json: bool, language: str, stall_after: float, max_tags: int, tags: tuple[str, ...]
) -> None:
    """Read a log directory or one log file, and replay the detectors."""
    monitor = replay(
        LogDirectory(path, final=True) if path.is_dir() else SingleFile(path),
        Options(stall_after=stall_after, max_tags=max_tags, tags=TagRules.parse(tags)),
    )
    runs = sorted(monitor.views(), key=lambda run: run.name)
    report: dict[str, Any] = {
        "runs": [
            run_json(run)
            | {"scalars": raw_scalars(run), "summary": summary_json(run), "loss_note": loss_note(run)}
            for run in runs
        ],
        "dropped": {reason: count for (_, reason), count in monitor.dropped.items() if count},
        "unreadable": {path: why for paths in monitor.unreadable.values() for path, why in paths.items()},
    }
    if as_json:
        click.echo(json.dumps(report, ensure_ascii=False).encode(errors="replace"))
    else:
        from trainmon.terminal.run_table import print_report  # rich is slow to load, so only the table does.

        print_report(report, path, language)
