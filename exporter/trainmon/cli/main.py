"""The `trainmon` command."""

import gc
import importlib
import logging
import os
import sys

import click

from trainmon.client import warn
from trainmon.model.translations import translated

COMMANDS = (
    "serve",
    "up",
    "run",
    "watch",
    "status",
    "gpus",
    "wait",
    "inspect",
    "diagnose",
    "relay",
    "reload",
    "backfill",
    "query",
    "doctor",
    "demo",
)


class LazyCommands(click.Group):
    """A group that imports only the command that runs, which keeps start-up fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*COMMANDS, "clients"):
            return None
        if cmd_name != "run":  # Under `run`, the training job inherits this environment.
            # Loading NumPy starts a spinning thread for each core, and nothing here multiplies matrices.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.disable()  # Imports make no garbage, and looking for some takes a seventh of the start-up.
        command: click.Command = getattr(importlib.import_module(f"trainmon.cli.{cmd_name}"), cmd_name)
        gc.freeze()
        gc.enable()
        return command


@click.group(
    cls=LazyCommands,
    invoke_without_command=True,
    context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="trainmon")
@click.pass_context
def trainmon(ctx: click.Context) -> None:
    """Tells you that a training run is in trouble, and why."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())
    elif (
        ctx.invoked_subcommand in ("serve", "relay", "run", "watch")
        and os.environ.get("TRAINMON_LANGUAGE", "").lower() == "zh"
    ):
        for handler in logging.getLogger().handlers:
            handler.addFilter(_in_chinese)


def _in_chinese(record: logging.LogRecord) -> bool:
    record.msg, record.args = translated(record.getMessage()).zh, ()
    return True


def _unsuggest_hidden(error: click.NoSuchOption) -> None:
    if error.ctx and error.possibilities:
        params = error.ctx.command.params
        hidden = {flag for each in params if getattr(each, "hidden", False) for flag in each.opts}
        error.possibilities[:] = [flag for flag in error.possibilities if flag not in hidden]


def main() -> None:
    logging.basicConfig(format="%(asctime)s trainmon: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    warn.prefix = ""
    logging.getLogger("trainmon").setLevel(logging.INFO)
    try:
        sys.exit(trainmon.main(prog_name="trainmon", standalone_mode=False))
    except click.ClickException as error:
        if isinstance(error, click.NoSuchOption):
            _unsuggest_hidden(error)
        click.echo(f"trainmon: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
