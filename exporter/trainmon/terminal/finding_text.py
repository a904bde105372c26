"""A diagnosis on the terminal."""

import textwrap
from collections.abc import Mapping

import click

from trainmon.detect.console.advice import failure_finding
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized
from trainmon.model.run import Setting

EVIDENCE = Localized("Evidence:", "依据：")
ADVICE = Localized("What to try:", "建议：")


def print_failure(
    diagnosis: Diagnosis, settings: Mapping[str, Setting], language: str, *, err: bool = False
) -> None:
    def say(text: Localized) -> str:
        return text.in_language(language)

    finding = failure_finding(diagnosis, None, settings, 0)
    prefix = "\ntrainmon: " if err else ""  # It follows the job's own output.
    lines = [
        f"{prefix}{click.style(diagnosis.cause, fg='red', bold=True)}: {say(finding.message)}",
        f"\n{say(EVIDENCE)}\n{textwrap.indent(diagnosis.evidence, '  ')}\n\n{say(ADVICE)}",
        *(f"  {number}. {say(each)}" for number, each in enumerate(finding.advice, 1)),
    ]
    click.echo("\n".join(lines), err=err)
