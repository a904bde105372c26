"""The logic of `make test-gpu`, against stand-ins."""

import contextlib
import os
import shutil
import sys

import pytest

from support import fake_smi, smi
from support.exporter import wait_for
from support.gpu_load import slowdown
from trainmon.model.gpu_fields import DCGM_FIELDS


def test_every_default_gauge_is_compared_or_has_no_counterpart():
    defaults = (field.classic.metric for field in DCGM_FIELDS if field.default)
    gauges = {
        each.name.removeprefix("DCGM_FI_").removeprefix("DEV_") for each in defaults if each.type == "gauge"
    }
    assert gauges - smi.QUERIED.keys() - smi.PROFILED.keys() == smi.NOT_IN_SMI


def test_equal_values_agree_and_wrong_missing_or_invented_ones_do_not(serve, gpus, tmp_path):
    gpus.set(1, clock_event_reasons=0x44, pstate=2, REMAPPED_PENDING=1, fan=55, SM_UTIL=None)
    exporter = serve(env=gpus.env)
    wait_for(lambda: exporter.samples("DCGM_FI_PROF_DRAM_ACTIVE"))
    theirs = shutil.copytree(gpus.directory, tmp_path / "theirs")
    tool = smi.Smi([sys.executable, fake_smi.__file__], os.environ | {"FAKE_NVML_DIR": str(theirs)})

    agreed, differences = smi.compare(exporter, tool, pause=0)
    assert differences == {}
    assert len(agreed) == 2 * (len(fake_smi.FILES) + len(smi.PROFILED))
    assert (agreed["1", "CLOCKS_EVENT_REASONS"], agreed["0", "FAN_SPEED"]) == (0x44, None)

    (theirs / "gpu0/used_mib").write_text("20512")
    (theirs / "gpu0/fan").write_text("30")
    (theirs / "gpu1/gpm2").write_text("71")
    (theirs / "gpu1/field82").unlink()
    _, differences = smi.compare(exporter, tool, pause=0)
    assert {key: attempts[-1][:2] for key, attempts in differences.items()} == {
        ("0", "FB_USED"): (20_512, 20_000),
        ("0", "FAN_SPEED"): (30, None),
        ("1", "PROF_SM_ACTIVE"): (0.71, None),
        ("1", "MEMORY_TEMP"): (None, 68),
    }


def test_a_slowdown_is_told_from_a_drift():
    state = {"now": 0.0, "factor": 1.0}

    def step():
        state["now"] += 0.01 * state["factor"] * (1 + state["now"] / 1000)

    @contextlib.contextmanager
    def watching():
        state["factor"] = 1.004
        yield
        state["factor"] = 1.0

    share, _ = slowdown(step, watching, rounds=5, seconds=10, clock=lambda: state["now"])
    assert share == pytest.approx(0.004, abs=0.0002)
