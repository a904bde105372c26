"""Input that cannot be used names its cause."""

import asyncio
import bz2
import gzip
import json
import lzma
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from support.watch import Watch
from trainmon.cli.main import trainmon as cli
from trainmon.model.point import Series
from trainmon.monitor.monitor import HISTORY, Monitor
from trainmon.monitor.options import Options
from trainmon.notify.targets import read_targets
from trainmon.storage import recorder as recorder_module
from trainmon.storage import writes
from trainmon.storage.recorder import Retention, recording

STATE = Path(__file__).parents[1] / "data/event-logs/hf_trainer/trainer_state.json"


@pytest.mark.parametrize(("packer", "command"), [(gzip, "zcat"), (bz2, "bzcat"), (lzma, "xzcat")])
@pytest.mark.parametrize("verb", ["diagnose", "inspect"])
def test_a_compressed_log_is_named_as_that(tmp_path, packer, command, verb):
    (tmp_path / "train.log").write_bytes(
        packer.compress(b"step 1 loss 2\nRuntimeError: CUDA out of memory\n")
    )
    result = CliRunner().invoke(cli, [verb, str(tmp_path / "train.log")])
    assert (result.exit_code, "is compressed" in result.output, command in result.output) == (1, True, True)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yml", "- targets:\n\t- a:1\n", "line 2: indent with spaces"),
        ("a.yml", "```yaml\n- targets: [a:1]\n```\n", "line 1"),
        ("a.YML", "- targets: [a:1]\n", "lower case"),
        ("a.yml", "targets: [a:1]\n", "Expected `array`"),
        ("a.json", '[{"targets": ["a:1"],}]', "line 1"),
    ],
)
def test_a_bad_targets_file_is_named_and_the_others_hold(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    (tmp_path / "good.json").write_text('[{\n\t"targets": ["b:2"]}]')
    found, (fault,) = read_targets(tmp_path)
    assert (found, name in fault, cause in fault) == ({"b:2"}, True, True), fault


def test_numbers_as_text_in_a_trainers_state_give_the_same_run(tmp_path):
    found = []
    for name, parse in (("plain", None), ("text", str)):
        (tmp_path / name).mkdir()
        state = json.loads(STATE.read_text(), parse_float=parse, parse_int=parse)
        (tmp_path / name / "trainer_state.json").write_text(json.dumps(state, indent=2))
        run = Watch(tmp_path / name).run
        found.append((run["state"], run["step"], run["metrics"]))
    assert found[0] == found[1] and found[0][1] == 60


def test_a_trimmed_history_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder_module, "TIDY_SECONDS", -1)
    monitor, steps = Monitor(Options(), time.time()), range(100_000)

    async def trim():
        async with recording(monitor, tmp_path, Retention(90, 2**20)) as recorder:
            points = (writes.save_points, "r", 0, [Series("loss", steps, steps, steps)])
            recorder.history.write([points])
            recorder.sweep(time.time())
            await asyncio.wrap_future(recorder.history.write([]))
        return recorder.history.notice

    notice = asyncio.run(trim())
    assert "limit of 1 MiB (--history-mib)" in notice and "100,000 points" in notice and notice in caplog.text
    assert monitor.dropped[HISTORY, "trimmed"] == 100_000


def test_inspect_does_not_wait_for_a_log_that_has_just_crashed(tmp_path):
    lines = "".join(f"step {step} loss {1 / step:.3f}\n" for step in range(1, 9))
    (tmp_path / "a.log").write_text(lines + "Traceback (most recent call last):\nKeyError: 'x'\n")
    (run,) = json.loads(CliRunner().invoke(cli, ["inspect", str(tmp_path), "--json"]).output)["runs"]
    assert (run["state"], run["cause"]) == ("failed", "python_exception")


def test_the_exporter_serves_its_process_series(exporter):
    assert exporter.value("process_resident_memory_bytes") > 2**20
    assert exporter.value("process_cpu_seconds_total") > 0
