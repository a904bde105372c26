"""Seeded mutations of good input. FUZZ_ROUNDS=100 runs a hundred times as many."""

import json
import os
import random
import shutil
from pathlib import Path

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.runs import restored
from support.watch import Watch
from trainmon.detect.console.advice import failure_finding
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.model.diagnosis import CAUSES
from trainmon.model.errors import PushError
from trainmon.model.run_status import NO_NOTES
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.monitor.run.view import RunView
from trainmon.sources.logs.formats import is_log
from trainmon.sources.logs.records import masked_crc
from trainmon.sources.push import parse_push
from trainmon.web.api.run_json import details_json, run_json
from trainmon.web.metrics.exposition import render
from trainmon.web.metrics.host_samples import host_samples
from trainmon.web.metrics.run_samples import run_samples

DATA = Path(__file__).parents[1] / "data"
SEEDS = range(4 * int(os.environ.get("FUZZ_ROUNDS", 1)))
NUMBERS = [
    0,
    1,
    -1,
    7,
    2**31,
    2**63 - 1,
    -(2**63),
    10**30,
    0.5,
    5e-324,
    1e-300,
    1e308,
    -1e308,
    "NaN",
    "Inf",
    "-Inf",
]
TEXTS = ["", " ", "paused", "loss", "a\nb", '"\\', "损失", "\0", "/", "x" * 70, "failed", "finished", "ended"]
TAGS = [
    "loss",
    "eval_loss",
    "val_acc",
    "lr",
    "grad_norm",
    "epoch",
    "tokens_seen",
    "samples_per_second",
    *TEXTS[1:],
]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 6)):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 8, 50])
        elsewhere = data[rng.randrange(len(data) + 1) :][:size]
        data[at : at + rng.choice([0, size, size])] = rng.choice(
            [rng.randbytes(size), b"\xff" * size, b"9" * size, elsewhere, b""]
        )
    return bytes(data)


def mutated_inside_records(rng, data):
    """With fresh checksums, so that the damage reaches the decoders."""
    whole = b""
    while len(data) >= 16:
        size = int.from_bytes(data[:8], "little")
        payload, data = data[12 : 12 + size], data[16 + size :]
        payload = mutated(rng, payload) if rng.random() < 0.2 else payload
        length = len(payload).to_bytes(8, "little")
        whole += length + masked_crc(length) + payload + masked_crc(payload)
    return whole


def everything_can_be_shown_and_stored(monitor, now):
    text = render([*run_samples(monitor.views(), 20_000)[0], *host_samples(monitor)]).decode()
    series = [
        (each.name, *sorted(each.labels.items()))
        for family in text_string_to_metric_families(text)
        for each in family.samples
    ]
    assert len(series) == len(set(series))
    for run in monitor.runs.values():
        json.dumps(run_json(RunView(run)) | details_json(RunView(run), NO_NOTES), allow_nan=False)
        msgspec.msgpack.encode(RunView(run).row())
        assert restored(run, now).lifecycle.state == run.lifecycle.state


@pytest.mark.parametrize("seed", SEEDS)
def test_the_record_readers(tmp_path, seed):
    rng = random.Random(seed)
    shutil.copytree(DATA / "event-logs", tmp_path / "logs")
    for path in sorted((tmp_path / "logs").rglob("*")):
        if is_log(path.name):
            inside = "tfevents" in path.name and seed % 2
            path.write_bytes((mutated_inside_records if inside else mutated)(rng, path.read_bytes()[:30_000]))
    watch = Watch(tmp_path / "logs")
    watch.wait(1000)
    assert watch.monitor.runs
    everything_can_be_shown_and_stored(watch.monitor, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_push_parser_and_what_follows_it(seed):
    rng, monitor, taken = random.Random(seed), Monitor(Options(stall_after=5), 1000), 0

    def usual(value, odd=NUMBERS, share=0.04):
        return rng.choice(odd) if rng.random() < share else value

    for now in range(1000, 1300):
        entries = [
            {"step": usual(now), "time": usual(now), "phase": usual("", TEXTS), "samples": usual(now)}
            | {"values": {tag: usual(rng.random(), share=0.2) for tag in rng.sample(TAGS, 6)}}
            for _ in range(rng.randrange(4))
        ]
        push = {
            "run": usual("r", TEXTS),
            "client": usual("c", TEXTS),
            "started": usual(1000),
            "sent": usual(now),
            "rank": usual(0),
        }
        push |= {
            "first": usual(4 * now),
            "entries": entries,
            "total_steps": usual(2000),
            "phase": usual("", TEXTS),
        }
        push |= {
            "launcher": usual(False, [True]),
            "parent": usual("", ["c"]),
            "gpus": usual([], [["a", "a"], [""]]),
        }
        push |= {"end": usual(None, [{"outcome": each, "error": "MemoryError"} for each in TEXTS[-3:]])}
        push |= {"about": {"config": {"batch_size": usual(8), "num_workers": usual(2, TEXTS)}}}
        push |= {"memory": {name: usual(now) for name in ("allocated", "peak", "reserved", "capacity")}}
        body = json.dumps(push).encode()
        try:
            monitor.ingest_push(parse_push(usual(body, [mutated(rng, body)], 0.1)), now)
            taken += 1
        except PushError:
            continue
        monitor.tick(usual(1, [100]), now)
        if now % 10 == 0:
            everything_can_be_shown_and_stored(monitor, now)
    assert taken > 100


@pytest.mark.parametrize("seed", SEEDS)
def test_the_log_matcher(seed):
    rng = random.Random(seed)
    logs = [path.read_bytes() for path in sorted((DATA / "console-logs").glob("*.log"))]
    for log in logs:
        diagnoser = Diagnoser()
        for line in [
            *log.splitlines(keepends=True),
            *rng.sample(rng.choice(logs).splitlines(keepends=True), 3),
        ]:
            diagnoser.feed(mutated(rng, line) if rng.random() < 0.3 else line)
        found = diagnoser.result()
        assert found.cause in CAUSES and len(found.evidence) < 1000 and "\n" not in found.evidence
        msgspec.msgpack.encode((found, failure_finding(found, 1, diagnoser.settings, 0)))
