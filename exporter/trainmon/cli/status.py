"""`trainmon status`: the runs and the GPUs, or one run's findings and advice."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from trainmon.client.exporter_client import DEFAULT_URL, ExporterClient
from trainmon.model.errors import SourceError
from trainmon.model.finding import Localized
from trainmon.model.run_status import RunStatus
from trainmon.model.secrets import mask
from trainmon.settings.options import CONFIG_OPTION, DATA_DIR_OPTION, LANGUAGE_OPTION, option
from trainmon.terminal.gpu_tables import gpus_table
from trainmon.terminal.layout import plain
from trainmon.terminal.lookup import Lookup, local_gpus
from trainmon.terminal.run_table import run_notes, runs_table

NO_RUNS = Localized(
    "No runs yet. Start one with `trainmon run -- python train.py`.",
    "还没有任务。可用 `trainmon run -- python train.py` 启动一个。",
)
NO_SUCH_RUN = Localized(
    "no run is named {!r}. `trainmon status` lists the runs",
    "没有名为 {!r} 的任务。`trainmon status` 会列出所有任务",
)
NO_EXPORTER = Localized(
    "No exporter answers at {}, so this is read from {}.", "{} 没有 exporter 应答，以下内容读自 {}。"
)


class CannotTell(click.ClickException):
    exit_code = 2  # `wait` keeps 1 for a run that went badly.


def lookup_options(command: Callable[..., Any]) -> Callable[..., Any]:
    url = option("--url", default=DEFAULT_URL, metavar="URL", help="The exporter to ask.")
    token = option("--token", help="The exporter's token. Prefer the variable: `ps` shows flags.")
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return as_json(url(token(DATA_DIR_OPTION(LANGUAGE_OPTION(CONFIG_OPTION(command))))))


@click.command()
@click.argument("run", required=False)
@lookup_options
def status(
    run: str | None, as_json: bool, url: str, token: str | None, data_dir: Path, language: str
) -> None:
    """Show the runs and GPUs, or one run's findings and advice."""
    url = ExporterClient(url).url
    try:
        runs, answer = Lookup(url, token, data_dir).find(run)
    except SourceError as error:
        raise CannotTell(str(error)) from None
    if run and not runs:
        raise CannotTell(NO_SUCH_RUN.in_language(language).format(run))
    if not (answer or as_json):
        click.echo(plain(NO_EXPORTER.in_language(language).format(mask(url), data_dir)), err=True)
    if run:
        print_run(runs[0], language, as_json=as_json)
        return
    gpus = answer.gpus if answer else local_gpus()
    if as_json:
        click.echo(msgspec.json.encode({"exporter": bool(answer), "runs": runs, "gpus": gpus}))
    else:
        click.echo("\n".join(_tables(runs, gpus, language)))


def _tables(runs: list[RunStatus], gpus: list[dict[str, Any]], language: str) -> Iterator[str]:
    yield from runs_table(runs, language) if runs else [NO_RUNS.in_language(language)]
    if gpus:
        yield from ("", *gpus_table(gpus, language))


def print_run(run: RunStatus, language: str, *, as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode(run))
    else:
        click.echo("\n".join([*runs_table([run], language), "", *run_notes(run, language)]).rstrip())
