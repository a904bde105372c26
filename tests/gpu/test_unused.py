"""A run that trains on the CPU, or on fewer GPUs than it was given."""

import pynvml
import pytest

from support.exporter import wait_for
from support.pushes import api
from trainmon.detect.gpu_unused import GpuUnused, Use
from trainmon.model.gpu import CardFault, Gpu, GpuFailure, GpuReading, GpuSnapshot, Holder
from trainmon.model.host import GpuSetup

CARDS = [Gpu(index, f"GPU-{index}", None, None) for index in range(4)]
OTHER = Holder(7, "python", 2**32)


def host(*, used=0, unlisted=False, **holders):
    listed = {gpu.uuid: holders.get(f"gpu{gpu.index}", ()) for gpu in CARDS}
    return GpuSnapshot(
        "", dict.fromkeys(CARDS, GpuReading(memory_used_bytes=used)), {} if unlisted else listed
    )


def judged(gpus=None, held=lambda _: (), config=(), output="", had_gpus=False, faults=(), stride=1, **setup):
    """Return the finding after one stall timeout. It must not have been raised and withdrawn on the way."""
    detector, seen, ever = GpuUnused(120), [], set()
    for second in range(0, 120, 3):
        ever.update(held(second))
        use = Use(ever, GpuSetup(**setup), dict(config), lambda: output, had_gpus, faults)
        detector.add(use, gpus or host(), second * stride, second)
        seen.append(detector.finding)
    assert detector.finding or not any(seen)
    return detector.finding


FAULT = CardFault(0, "GPU-0", 0, 0, (120,), "reset", "down")
DEAD = GpuSnapshot("", {}, lost={CARDS[0]: GpuFailure("", 1)})
NO_DRIVER = GpuSnapshot("", {}, outage="the NVIDIA driver is not loaded; see what nvidia-smi says")


@pytest.mark.parametrize(
    ("case", "severity", "words"),
    [
        ({}, "warning", "trains on the CPU"),
        ({"visible": "2"}, "critical", "given CUDA_VISIBLE_DEVICES=2"),
        ({"visible": "0", "gpus": host(gpu0=(OTHER,))}, "critical", "trains on the CPU"),
        ({"visible": "0", "has_cpu_build": True}, "critical", "CPU build"),
        ({"has_cpu_build": True}, "warning", "CPU build"),
        ({"command": "python t.py --device cuda:0"}, "critical", "is_available"),
        ({"command": "python t.py --cuda --lr 1"}, "critical", "is_available"),
        ({"command": "python t.py --gpu_memory_utilization 0.9 --gpus 0"}, "warning", "is_available"),
        ({"command": "python t.py --gpu 0"}, "critical", "is_available"),
        ({"visible": "0", "command": "python t.py --eval-device cpu --cpu 8"}, "critical", "is_available"),
        ({"visible": "0", "config": {"offload_optimizer_device": "cpu"}}, "critical", "is_available"),
        ({"config": {"accelerator": "gpu"}}, "critical", "is_available"),
        ({"visible": "0", "config": {"device": "cpu"}}, "warning", "is_available"),
        ({"visible": "0", "config": {"use_cpu": False}}, "critical", "is_available"),
        (
            {"output": "x.py:1: UserWarning: CUDA initialization: The driver is too old\n"},
            "critical",
            "too old",
        ),
        ({"had_gpus": True}, "critical", "is_available"),
        ({"gpus": DEAD, "faults": [FAULT]}, "critical", "XID 120"),
        ({"gpus": NO_DRIVER, "has_cuda_open": False}, "critical", "driver is not loaded"),
        ({"visible": "0,1,2", "held": lambda _: ["GPU-0"]}, "critical", "`torchrun --nproc-per-node 3`"),
        ({"visible": "0,1", "held": lambda _: ["GPU-3"], "has_ranks": True}, "critical", "1 of the 2 GPUs"),
    ],
)
def test_it_is_told_with_its_reason(case, severity, words):
    finding = judged(**case)
    assert finding.severity == severity and words in str(finding)


@pytest.mark.parametrize(
    "case",
    [
        {"visible": ""},
        {"visible": "-1"},
        {"visible": "0", "command": "python t.py --device cpu"},
        {"visible": "0", "command": "python t.py --no-cuda"},
        {"visible": "0", "config": {"use_cpu": True}},
        {"visible": "0", "command": "python t.py --device -1"},
        {"visible": "0", "output": "GPU available: True (cuda), used: False"},
        {"visible": "0", "is_elsewhere": True},
        {"visible": "0", "stride": 0},
        {"visible": "0", "gpus": host(unlisted=True)},
        {"visible": "0", "gpus": host(used=2**33)},
        {"visible": "0", "gpus": host(gpu0=(Holder(None, None, 9),))},
        {"visible": "0", "gpus": host(gpu0=(Holder(7, "nvidia-cuda-mps", 9),))},
        {"visible": "0", "gpus": host(gpu0=(Holder(7, "ray::WorkerDict", 9),))},
        {"visible": "0", "gpus": NO_DRIVER, "has_cuda_open": True},
        {"visible": "0", "gpus": NO_DRIVER},
        {"held": lambda _: ["GPU-0"]},
        {"visible": "0,1", "held": lambda _: ["GPU-0"], "gpus": host(gpu1=(OTHER,))},
        {"visible": "0,1", "held": lambda second: [f"GPU-{second // 60}"]},
        {"visible": "0", "held": lambda second: ["GPU-0"] * (20 < second < 40)},
    ],
)
def test_it_stays_quiet(case):
    assert judged(**case) is None


def unused(exporter, name):
    runs = (run for run in api(exporter, "status")["runs"] if run["name"] == name)
    return next((each for run in runs for each in run["findings"] if each["kind"] == "gpu_unused"), None)


def test_real_jobs_are_told_apart_by_their_environment(watching, card, jobs, bots):
    exporter = watching(stall_after=4)
    card.set(0, processes=[(jobs.start("half", env={"CUDA_VISIBLE_DEVICES": "0,1"}), 2**30)])
    jobs.start("kept-off", "client", env={"CUDA_VISIBLE_DEVICES": ""})
    jobs.start("given", "client", env={"CUDA_VISIBLE_DEVICES": "1"})
    jobs.start("plain")
    severities = [
        wait_for(lambda name=name: unused(exporter, name))["severity"] for name in ("half", "given", "plain")
    ]
    assert severities == ["critical", "critical", "warning"] and not unused(exporter, "kept-off")
    assert not exporter.samples("training_run_gpu_info", run="given")
    jobs.order("plain", "finish")
    jobs.started["plain"].wait(30)
    bots.wait_about("It uses 1 of the 2 GPUs")
    card.set(1, processes=[(jobs.started["given"].pid, 2**30)])
    wait_for(lambda: not unused(exporter, "given")["active"])
    exporter.stop()
    assert "It trains on the CPU" in bots.about("Training finished · plain")[0]
    assert not any("plain" in text for text in bots.about("not using its GPUs"))


def test_a_broken_driver_is_named_and_a_host_with_no_card_is_quiet(serve, card, jobs):
    card.fail_driver(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    broken, plain = serve("--stall-after=2", env=card.env), serve("--stall-after=2")
    for name, exporter in (("plain", plain), ("job", broken)):
        jobs.start(name, "client", env={"TRAINMON_URL": exporter.url, "CUDA_VISIBLE_DEVICES": "0"})
    assert "reboot to finish the driver's upgrade" in wait_for(lambda: unused(broken, "job"))["advice"][0]
    assert not unused(plain, "plain")
