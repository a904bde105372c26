"""`trainmon gpus`: who holds each GPU, and for how long each user has."""

from pathlib import Path

import click
import msgspec

from trainmon.cli.status import CannotTell, lookup_options
from trainmon.client.exporter_client import ExporterClient
from trainmon.model.errors import SourceError
from trainmon.model.finding import Localized
from trainmon.settings.options import Duration
from trainmon.terminal.gpu_tables import holders_table, hours_table
from trainmon.terminal.lookup import Lookup

NO_GPU = Localized(
    "No GPU was found. `trainmon doctor` says why.", "未发现 GPU，可运行 `trainmon doctor` 查看原因。"
)
HINT = Localized(
    "The exporter is in a container, and cannot read these jobs' files. To watch one, run `trainmon watch PID`.",
    "exporter 在容器中运行，读不到这些任务的文件。如需监控，请运行 `trainmon watch PID`。",
)
NO_HOURS = Localized(
    "Nobody is known to have held a GPU in that time.", "这段时间内没有任何用户占用 GPU 的记录。"
)


@click.command()
@click.option(
    "--since", type=Duration(), help="Show each user's busy and idle GPU-hours in this time, such as 7d."
)
@lookup_options
def gpus(
    since: float | None, as_json: bool, url: str, token: str | None, data_dir: Path, language: str
) -> None:
    """Show who holds each GPU, or each user's GPU-hours."""
    lookup = Lookup(ExporterClient(url).url, token, data_dir)
    try:
        found = lookup.gpu_hours(since) if since else lookup.gpus()
    except SourceError as error:
        raise CannotTell(str(error)) from None
    if as_json:
        click.echo(msgspec.json.encode({"users" if since else "gpus": found}))
    elif found:
        click.echo("\n".join((hours_table if since else holders_table)(found, language)))
        if any(
            gpu.get("out_of_reach") and each["pid"] and not each["run"]
            for gpu in found
            for each in gpu.get("holders") or ()
        ):
            click.echo(f"\n{HINT.in_language(language)}")
    else:
        click.echo((NO_HOURS if since else NO_GPU).in_language(language))
