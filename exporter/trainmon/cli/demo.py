"""`trainmon demo`: the product at work, with no GPU."""

import tempfile
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trainmon.cli.up import up

STALL_AFTER = 20.0  # so that each run has had its trouble within a minute or so


@click.command(params=up.params)
@click.pass_context
def demo(ctx: click.Context, /, **options: Any) -> None:
    """`up`, with five small trainings and simulated GPUs. It keeps nothing."""
    with tempfile.TemporaryDirectory(prefix="trainmon-demo-") as scratch:
        # What a user has set up for real runs is neither read nor written.
        own = {
            "data_dir": Path(scratch),
            "logdir": (),
            "log": (),
            "stall_after": STALL_AFTER,
            "interval": 1.0,
        }
        own = {
            name: value
            for name, value in own.items()
            if ctx.get_parameter_source(name) is not ParameterSource.COMMANDLINE
        }
        ctx.invoke(up, **options | own | {"demo": True})
