"""`trainmon demo`: the whole stack with sample runs and simulated GPUs."""

import os
import tempfile
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trainmon.cli.up import free_port, up
from trainmon.model.address import Address
from trainmon.notify.chat_settings import VARIABLES

STALL_AFTER = 20.0  # With this timeout, each run shows its problem within about a minute.


@click.command(params=[*up.params])
@click.option("--to-chats", is_flag=True, help="Send the demo's alerts to the chats that you have set.")
@click.pass_context
def demo(ctx: click.Context, /, to_chats: bool, **options: Any) -> None:
    """Try trainmon on five small trainings and simulated GPUs. It saves nothing."""
    # The demo's heartbeats would hide an outage of the real stack.
    for name in ("TRAINMON_HEARTBEAT_URL", *(() if to_chats else VARIABLES)):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="trainmon-demo-") as scratch:
        # What a user has set up for real runs is neither read nor written.
        overrides = {
            "data_dir": Path(scratch),
            "logdir": (),
            "log": (),
            "stall_after": STALL_AFTER,
            "interval": 1.0,
            "remote_write_url": None,
        } | ({} if to_chats else {"webhook_url": None})
        # It runs beside the real stack, which may hold the usual ports.
        overrides["listen"] = Address(options["listen"].host, free_port(options["listen"].port))
        overrides |= {name: free_port(port) for name, port in options.items() if name.endswith("_port")}
        overrides = {
            name: value
            for name, value in overrides.items()
            if ctx.get_parameter_source(name) is not ParameterSource.COMMANDLINE
        }
        ctx.invoke(up, **options | overrides | {"demo": True})
