"""`make test-gpu`: needs an NVIDIA GPU with MIG off, nvidia-smi and a PyTorch with CUDA. Keep other work off it."""

import shutil
import time

import pytest
import torch

from support.exporter import wait_for
from support.gpu_load import repeating, slowdown, switched_off, training_step
from support.smi import Smi, compare, exported

DEVICE = "cuda"
HEAVY = {"width": 4096, "batch": 8192}  # keeps the GPU busy
LIGHT = {"width": 512, "batch": 256}  # bound by kernel launches, which a poll could hold up
ROUNDS, SECONDS = 12, 10
WARM_UP_STEPS = 3000
GOAL = 0.005


@pytest.fixture
def start(serve):
    assert shutil.which("nvidia-smi") and torch.cuda.is_available(), (
        "this needs a GPU, and a PyTorch with CUDA"
    )

    def start():
        exporter = serve("--interval", "1", "--devices", "g")
        exporter.wait_value(1, "trainmon_source_up", source="gpu")
        time.sleep(1.5)  # rates need a second poll
        return exporter

    return start


def agreeing(exporter):
    agreed, differences = compare(exporter, Smi(["nvidia-smi"]), pause=1.5)
    for sample in exporter.samples("DCGM_FI_DEV_GPU_TEMP"):
        gpu, labels = sample.labels["gpu"], sample.labels
        print(f"\nGPU {gpu}: {labels['modelName']}, driver {labels['DCGM_FI_DRIVER_VERSION']}")
        print("  agreed:", {name: value for (index, name), value in sorted(agreed.items()) if index == gpu})
    print(
        "  not compared:",
        sorted({name for _, name in exported(exporter).keys() - agreed - differences.keys()}),
    )
    assert differences == {}
    assert {"GPU_TEMP", "SM_CLOCK"} <= {name for (_, name), value in agreed.items() if value is not None}
    return agreed


def test_gauges_agree_with_nvidia_smi_when_idle(start):
    agreeing(start())


def test_gauges_agree_with_nvidia_smi_under_load(start):
    exporter = start()
    with repeating(training_step(DEVICE, **HEAVY)):
        wait_for(
            lambda: any(each.value > 50 for each in exporter.samples("DCGM_FI_DEV_GPU_UTIL")), timeout=60
        )
        time.sleep(SECONDS)  # for clocks and power to settle
        agreed = agreeing(exporter)
    assert max(value or 0 for (_, name), value in agreed.items() if name == "GPU_UTIL") > 50


def test_polling_every_second_costs_a_training_loop_under_half_a_percent(start):
    """One exporter lives through both arms, and is frozen in one. So the GPU never rests, and nothing starts."""
    exporter, step = start(), training_step(DEVICE, **LIGHT)
    with switched_off(exporter) as polling:
        for _ in range(WARM_UP_STEPS):
            step()
        share, error = slowdown(step, polling, ROUNDS, SECONDS)

    print(f"steps take {share:+.2%} longer while polled, with a standard error of {error:.2%}")
    assert share < GOAL
