"""`trainmon diagnose`: the cause of the failure in a console log."""

import codecs
import json
from dataclasses import asdict
from io import BufferedReader

import click

from trainmon.detect.console.advice import failure_finding
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.excerpts import end_of_log, readable
from trainmon.detect.console.last_words import stop_in
from trainmon.model.finding import Localized
from trainmon.sources.host.packages import with_versions
from trainmon.sources.logs.reader import unpacker_of
from trainmon.terminal.layout import print_failure

BLOCK_BYTES = 2**18
STANDS = Localized(
    "It has no error, and ends before a first step, at: {}", "日志中没有报错，但在第一步之前就停在了：{}"
)
HEALTHY = Localized("No failure found in this log.", "日志中未发现故障。")


@click.command()
@click.argument("log", type=click.File("rb"))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--language",
    type=click.Choice(Localized._fields, case_sensitive=False),
    default="en",
    envvar="TRAINMON_LANGUAGE",
    show_envvar=True,
    help="Language of the message and advice.",
)
def diagnose(log: BufferedReader, as_json: bool, language: str) -> None:
    """Say why a job failed, from its console log. Give - for standard input."""

    diagnoser, end = _read(log)
    diagnosis = with_versions(diagnoser.result())
    finding = failure_finding(diagnosis, None, diagnoser.settings, 0)
    failed = diagnosis.cause != "none"
    message = (finding.message if failed else HEALTHY).in_language(language)
    advice = [each.in_language(language) for each in finding.advice if failed]
    if not failed and (stop := stop_in(readable(end))):
        message, advice = STANDS.in_language(language).format(stop[1]), [stop[0].fix.in_language(language)]
    if as_json:
        click.echo(
            json.dumps(
                asdict(diagnosis) | {"message": message, "advice": advice}, ensure_ascii=False
            ).encode()
        )
    elif failed:
        print_failure(diagnosis, diagnoser.settings, language)
    else:
        click.echo("\n".join([message, *advice]))


def _read(log: BufferedReader) -> tuple[Diagnoser, bytes]:
    """Return the log's last lines too."""
    diagnoser, end = Diagnoser(), b""
    try:
        block = log.read(BLOCK_BYTES)
        if command := unpacker_of(block):
            raise click.ClickException(f"the log is compressed: try `{command} LOG | trainmon diagnose -`")
        if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise click.ClickException(
                "the log is UTF-16: try `iconv -f UTF-16 -t UTF-8 LOG | trainmon diagnose -`"
            )
        while block:
            diagnoser.feed(block)
            end, block = end[-BLOCK_BYTES:] + block, log.read(BLOCK_BYTES)
    except OSError as error:
        raise click.ClickException(f"cannot read the log: {error.strerror}") from error
    return diagnoser, end_of_log(end)
