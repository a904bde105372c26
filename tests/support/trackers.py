"""Running the real trackers offline, and making their files by hand."""

import json
import os
import struct
import subprocess
import sys
import zlib

from trainmon.backfill.replay import replay
from trainmon.monitor.options import Options
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.trackers import wandb

BLOCK = 32768
WANDB_HEADER = bytes.fromhex("3a572642e1be00")
SWANLAB_HEADER = b":SWL\xd6\xe1\x02"


def offline(logs):
    """An environment in which neither tracker reads the developer's settings or reaches a server."""
    private = str(logs.parent / "tracker-home")
    logs.mkdir(exist_ok=True)
    inherited = {key: each for key, each in os.environ.items() if not key.startswith(("WANDB_", "SWANLAB_"))}
    return inherited | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(logs),
        "WANDB__TRANSACTION_LOG_FLUSH_INTERVAL": "0.1",
        "SWANLAB_MODE": "offline",
        "SWANLAB_LOGDIR": str(logs / "swanlog"),
        **dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "SWANLAB_ROOT"), private),
    }


def run_script(logs, script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=offline(logs), cwd=logs, capture_output=True, text=True, timeout=90)


def inspected(logs):
    return {run.name: run for run in replay(LogDirectory(logs), Options()).views()}


def framed(payloads, header=WANDB_HEADER):
    """Return the file's bytes, and the first and last block of each record."""
    data, blocks = bytearray(header), []
    for payload in payloads:
        first = None
        while first is None or payload:
            if (room := BLOCK - len(data) % BLOCK) < 7:
                data += bytes(room)
                room = BLOCK
            piece, payload = payload[: room - 7], payload[room - 7 :]
            kind = (2 if payload else 1) if first is None else (3 if payload else 4)
            first = len(data) // BLOCK if first is None else first
            data += struct.pack("<IHB", zlib.crc32(bytes([kind]) + piece), len(piece), kind) + piece
        blocks.append((first, (len(data) - 1) // BLOCK))
    return bytes(data), blocks


def record(**fields):
    return wandb.Record(**fields).SerializeToString()


def _items(values):
    return [{"key": key.encode(), "value_json": json.dumps(each).encode()} for key, each in values.items()]


def start(time, name="", **config):
    run = {"display_name": name.encode(), "start_time": {"seconds": int(time)}}
    return record(run=run | {"config": {"update": _items(config)}})


def row(time, own, values):
    return record(history={"item": _items({"_step": own, "_timestamp": time} | values)})


def stats(time):
    return record(stats={"timestamp": {"seconds": int(time)}})


def printed(time, line):
    return record(output={"timestamp": {"seconds": int(time)}, "line": line.encode()})


def exited(code):
    return record(exit={"exit_code": code})


def write_run(logs, payloads, run_id="abc", launch="20240101_120000"):
    path = logs / f"wandb/run-{launch}-{run_id}/run-{run_id}.wandb"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(framed(payloads)[0])
    return path
