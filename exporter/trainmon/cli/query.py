"""`trainmon query`: PromQL from a terminal, with no password to look up."""

import json
from pathlib import Path

import click

from trainmon.model.finding import Localized
from trainmon.settings.options import CONFIG_OPTION, DATA_DIR_OPTION, LANGUAGE_OPTION, PROMETHEUS_URL_OPTION
from trainmon.sources.prometheus_api import Prometheus, PrometheusError, result_lines

EMPTY = Localized("No series matches.", "没有匹配的序列。")


@click.command()
@click.argument("expression", metavar="EXPR")
@click.option("--json", "as_json", is_flag=True, help="Print Prometheus's own answer.")
@PROMETHEUS_URL_OPTION
@CONFIG_OPTION
@DATA_DIR_OPTION
@LANGUAGE_OPTION
def query(expression: str, as_json: bool, prometheus_url: str, data_dir: Path, language: str) -> None:
    """Ask the stack's Prometheus for the value of a PromQL expression."""
    try:
        answer = Prometheus(prometheus_url, data_dir).get("query", query=expression)
    except PrometheusError as error:
        raise click.ClickException(error.words.in_language(language)) from None
    if as_json:
        click.echo(json.dumps(answer, ensure_ascii=False))
    elif answer["result"]:
        click.echo("\n".join(result_lines(answer)))
    else:
        click.echo(EMPTY.in_language(language), err=True)
