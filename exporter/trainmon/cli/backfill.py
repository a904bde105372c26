"""`trainmon backfill`: load what was logged before Prometheus was watching."""

import time
from collections import Counter
from pathlib import Path

import click

from trainmon.backfill.past_series import PastSeries
from trainmon.backfill.replay import read_all, replay
from trainmon.model.finding import Localized
from trainmon.model.logs import LogChunk
from trainmon.model.metrics import LAST_PROGRESS
from trainmon.model.tags import TagRules
from trainmon.monitor.options import Options
from trainmon.settings.options import (
    DATA_DIR_OPTION,
    LANGUAGE_OPTION,
    PROMETHEUS_URL_OPTION,
    option,
    reading_options,
)
from trainmon.sources.logs.directory import watch_directories
from trainmon.sources.prometheus_api import Prometheus, PrometheusError

JOB = "trainmon"
WINDOW_MARGIN = 3600  # Prometheus's time window advances during the upload.
LOADED = Localized(
    "Loaded {:,} points of {} of {} runs into {}.",
    "已把 {0:,} 个数据点写入 {3}，来自 {2} 个训练任务中的 {1} 个。",
)
LEFT_OUT = {
    "later": Localized(
        "{:,} points were left out because Prometheus was scraping their run by then, or they lie in the future.",
        "跳过了 {:,} 个数据点：当时 Prometheus 已在抓取该任务，或者它们的时间在未来。",
    ),
    "too_old": Localized(
        "{:,} points were left out as older than --days.", "跳过了 {:,} 个早于 --days 的数据点。"
    ),
    "untimed": Localized(
        "{:,} points were left out because their file gives no usable time.",
        "跳过了 {:,} 个数据点：文件中没有可用的时间。",
    ),
}


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@PROMETHEUS_URL_OPTION
@option("--instance", help="The exporter's `instance` label, if Prometheus scrapes more than one.")
@option(
    "--days",
    type=click.IntRange(min=1),
    default=90,
    metavar="N",
    help="How far back Prometheus takes points.",
)
@option("--host-logdir", hidden=True)
@DATA_DIR_OPTION
@LANGUAGE_OPTION
@reading_options
def backfill(
    directory: Path,
    prometheus_url: str,
    instance: str | None,
    days: int,
    host_logdir: str | None,
    data_dir: Path,
    language: str,
    stall_after: float,
    max_tags: int,
    tags: tuple[str, ...],
) -> None:
    """Load the runs in DIR into Prometheus. Give the directory that the exporter has as --logdir."""
    options = Options(stall_after=stall_after, max_tags=max_tags, tags=TagRules.parse(tags))
    prometheus = Prometheus(prometheus_url, data_dir)
    first_pass, second_pass = (watch_directories([directory], host_logdir)[0] for _ in range(2))
    try:
        labels = {"job": JOB, "instance": instance or _only_instance(prometheus)}
        scraped_from = _scraped_from(prometheus, days)
        oldest, now = time.time() - days * 86400 + WINDOW_MARGIN, time.time()
        monitor = replay(first_pass, options)
        runs = {
            name: PastSeries(
                run.shown, options, labels | {"run": name}, (oldest, scraped_from.get(name, now))
            )
            for name, run in monitor.runs.items()
            if run.shown
        }
        for update in read_all(second_pass):
            if isinstance(update, LogChunk):
                owner = monitor.registry.owner(update.location.run_path, update.job_time)
                if owner and owner.name in runs:
                    prometheus.write(list(runs[owner.name].of(update)))
    except PrometheusError as error:
        raise click.ClickException(error.words.in_language(language)) from None
    counts = sum((run.counts for run in runs.values()), Counter[str]())
    loaded = sum(run.counts["sent"] > 0 for run in runs.values())
    click.echo(LOADED.in_language(language).format(counts["sent"], loaded, len(runs), prometheus.url))
    for reason, words in LEFT_OUT.items():
        if counts[reason]:
            click.echo(words.in_language(language).format(counts[reason]))


def _only_instance(prometheus: Prometheus) -> str:
    """Return the scraped `instance` label, so that backfilled and scraped points form one curve."""
    targets = prometheus.get("targets")["activeTargets"]
    instances = sorted({each["labels"]["instance"] for each in targets if each["labels"]["job"] == JOB})
    if len(instances) != 1:
        found = ", ".join(instances)
        raise PrometheusError(
            f"say with --instance which exporter reads these logs (Prometheus has {found or 'none yet'})",
            f"请用 --instance 指明读取这些日志的 exporter（Prometheus 现有：{found or '无'}）",
        )
    return str(instances[0])


def _scraped_from(prometheus: Prometheus, days: int) -> dict[str, float]:
    """Return each run's earliest scraped progress time. That series is never backfilled."""
    query = f"min by (run) (min_over_time({LAST_PROGRESS.name}[{days}d]))"
    return {
        each["metric"]["run"]: float(each["value"][1])
        for each in prometheus.get("query", query=query)["result"]
    }
