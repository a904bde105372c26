"""`trainmon inspect`: what trainmon makes of a log directory or file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from trainmon.backfill.replay import SingleFile, replay
from trainmon.model.finding import Localized
from trainmon.model.run_status import RunStatus
from trainmon.model.tags import TagRules
from trainmon.monitor.options import Options
from trainmon.settings.options import LANGUAGE_OPTION, reading_options
from trainmon.sources.logs.directory import LogDirectory
from trainmon.terminal.layout import plain
from trainmon.terminal.run_table import run_notes, runs_table
from trainmon.web.api.run_json import loss_note, raw_scalars, run_json, summary_json

NO_RUNS = Localized(
    "No runs in {}: it has no log with a loss or other metrics. Compressed logs are not read.",
    "{} 中没有任务：没有日志包含损失或其他指标。压缩的日志不会被读取。",
)
UNREADABLE = Localized("Cannot read {}: {}", "无法读取 {}：{}")
DROPS = {
    "damaged": Localized("{:,} damaged records were skipped.", "已跳过 {:,} 条损坏的记录。"),
    "tag_cap": Localized(
        "{:,} points were over the limit on metrics (--max-tags).",
        "有 {:,} 个点超出了指标数上限（--max-tags）。",
    ),
}


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@LANGUAGE_OPTION
@reading_options
def inspect(
    path: Path, as_json: bool, language: str, stall_after: float, max_tags: int, tags: tuple[str, ...]
) -> None:
    """Report what happened in a log directory or one log file."""
    monitor = replay(
        LogDirectory(path, final=True) if path.is_dir() else SingleFile(path),
        Options(stall_after=stall_after, max_tags=max_tags, tags=TagRules.parse(tags)),
    )
    monitor.note_sweeps()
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
        for line in _lines(report, [run.status() for run in runs], path, language):
            click.echo(line)


def _lines(report: dict[str, Any], runs: list[RunStatus], path: Path, language: str) -> Iterator[str]:
    yield from runs_table(runs, language) if runs else [plain(NO_RUNS.in_language(language).format(path))]
    for run, more in zip(runs, report["runs"], strict=True):
        source = [plain(f"  {more['loss_note'][language]}")] if more["loss_note"] else []
        if notes := [*source, *run_notes(run, language, more["summary"])]:
            yield from ("", click.style(plain(run.name), bold=True), *notes)
    for reason, count in report["dropped"].items():
        yield plain("\n" + DROPS[reason].in_language(language).format(count), "yellow")
    for file, reason in report["unreadable"].items():
        yield plain(UNREADABLE.in_language(language).format(file, reason), "red")
