"""Whose fault a crash or a hang was, and what the chat is told of a card, on a clock that the test moves."""

import time

import pytest

from support.chat import Chat
from support.cluster import Job
from support.h100 import rows
from trainmon.detect.outcome import Evidence, cause_of
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.gpu import Gpu, GpuFailure, GpuReading, GpuSnapshot, Holder, XidEvent, XidUpdate
from trainmon.model.gpu_layout import Devices
from trainmon.model.host import ProcessRef
from trainmon.model.push_protocol import End
from trainmon.monitor.monitor import GPU
from trainmon.notify.conditions import GpuAlerts
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.poller import SourceHealth

CARDS = [Gpu(index, f"GPU-{index}", None, None) for index in range(2)]
LAUNCH_FAILURE = Diagnosis("cuda_illegal_access", evidence="CUDA error: unspecified launch failure")


def read(job, readings=None, holders=(), lost=None):
    job.monitor.sources[GPU] = SourceHealth(1000, time.monotonic())
    answers = {gpu: GpuReading() for gpu in CARDS if gpu not in (lost or {})} | (readings or {})
    job.monitor.ingest_gpus(GpuSnapshot("", answers, dict(holders), lost=lost or {}), job.now)


def xid(job, code, gpu=0):
    job.monitor.ingest_xids(XidUpdate(frozenset(CARDS), (XidEvent(CARDS[gpu], code, job.now),)))


def train(job, seconds):
    for _ in range(seconds // 2):
        job.train(1, seconds=2)
        read(job)


@pytest.mark.parametrize(
    ("before", "after", "code", "cause"),
    [
        (4, None, 48, "gpu_hardware"),
        (4, None, 94, "gpu_hardware"),
        (None, 60, 120, "gpu_hardware"),
        (None, 600, 120, "cuda_illegal_access"),
        (600, None, 109, "cuda_illegal_access"),
        (40, None, 94, "cuda_illegal_access"),
        (None, 60, 94, "cuda_illegal_access"),
        (4, None, 31, "cuda_illegal_access"),
    ],
)
def test_a_crash_is_tied_to_an_xid_around_its_time(before, after, code, cause):
    job = Job()
    train(job, 20)
    if before:
        xid(job, code)
        train(job, before)
    job.push(end=End("failed", diagnosis=LAUNCH_FAILURE))
    if after:
        job.wait(after)
        xid(job, code)
    job.wait(10)
    assert job.run.lifecycle.failure.cause == cause
    assert (f"XID {code}" in job.finding("failure")["message"]) == (cause == "gpu_hardware")


@pytest.mark.parametrize(
    ("cause", "evidence", "is_the_card"),
    [
        ("python_exception", "KeyError: 'labels'", False),
        ("python_exception", "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", True),
        ("python_exception", "Segmentation fault (core dumped)", True),
        ("driver_mismatch", "AssertionError: Torch not compiled with CUDA enabled", False),
        ("nccl_timeout", "Watchdog caught collective operation timeout", True),
        ("cuda_assert", "CUDA error: device-side assert triggered", False),
        ("cuda_oom", "CUDA out of memory", False),
        ("missing_file", "FileNotFoundError: cuda.yaml", False),
    ],
)
def test_a_fault_explains_only_what_a_card_can_cause(cause, evidence, is_the_card):
    job = Job()
    train(job, 20)
    xid(job, 79)
    job.push(end=End("failed", diagnosis=Diagnosis(cause, evidence=evidence)))
    assert job.run.lifecycle.failure.cause == ("gpu_hardware" if is_the_card else cause)


def test_a_job_that_is_killed_long_after_a_nan_has_not_died_of_it():
    assert cause_of(Evidence(exit_status=-9, error=Diagnosis("nan_loss"))).cause == "host_oom"


def test_a_hang_on_a_card_that_is_lost_is_one_message_and_its_return_another():
    chat = Chat(job := Job())
    train(job, 20)
    xid(job, 79)
    for _ in range(100):
        read(job, lost={CARDS[0]: GpuFailure("", is_gone=True)})
        chat.during(10)
    stall = job.finding("stall")
    assert "GPU 0 has failed with XID 79. Your code is probably not to blame." in stall["message"]
    assert chat.titles == ["A GPU had a hardware fault · job"] and "Next: Reboot the host" in chat.texts[0]
    read(job)
    chat.during(20)
    assert chat.titles[1:] == ["All clear: A GPU has stopped answering"]


def test_a_run_that_trains_on_after_the_cards_message_is_told_of_when_it_dies():
    chat = Chat(job := Job())
    train(job, 20)
    xid(job, 48)
    chat.during(30, train=True)
    job.push(end=End("failed", diagnosis=LAUNCH_FAILURE))
    chat.during(30)
    assert chat.titles == ["A GPU had a hardware fault · job", "Training failed · job"]


@pytest.mark.parametrize(("visible", "is_the_card"), [(None, True), ("0", True), ("1", False), ("", False)])
def test_a_job_that_finds_no_device_is_tied_to_a_card_that_it_could_see(visible, is_the_card):
    job = Job(ranks=0)
    read(job, lost={CARDS[0]: GpuFailure("", 1)})
    setup = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    job.details = [{"process": ProcessRef(1, pid_space()), "setup": setup}]
    job.launch()
    job.push(end=End("failed", diagnosis=Diagnosis("driver_mismatch", evidence="No CUDA GPUs are available")))
    assert job.run.lifecycle.failure.cause == ("gpu_hardware" if is_the_card else "driver_mismatch")


def test_a_run_that_is_started_again_on_the_failed_card_is_told_so():
    chat = Chat(job := Job())
    train(job, 20)
    for _ in range(2):
        read(job, lost={CARDS[0]: GpuFailure("", 1)})
        job.push(end=End("failed", diagnosis=LAUNCH_FAILURE))
        chat.during(400)
        job.launch()
        job.train(1)
    assert chat.titles == ["A GPU had a hardware fault · job", "Training failed · job"]
    assert "The driver says that GPU 0 has failed." in chat.texts[1]


@pytest.mark.parametrize(("leak", "words"), [(0, "has not grown in the last"), (10, "It has grown by ")])
def test_a_full_card_is_told_with_its_holder_and_no_guess_at_the_batch(leak, words):
    chat = Chat(job := Job())
    for index, row in enumerate(rows("cache-full", 0, 100)):
        used, free = ((row["used_mib"] + leak * index) * 2**20, (row["free_mib"] - leak * index) * 2**20)
        holders = tuple(
            Holder(int(pid), "python", mib * 2**20, "alice") for pid, mib in row["holders"].items()
        )
        read(job, {CARDS[0]: GpuReading(memory_used_bytes=used, memory_free_bytes=free)}, {"GPU-0": holders})
        job.train(1)
        chat.look()
    (text,) = chat.texts
    assert (
        "nearly full" in text
        and "It is held by python (alice, PID 1421) with 76.3 GiB." in text
        and words in text
    )
    assert "batch" not in text and "nvidia-smi" not in text


def test_a_job_alone_hears_of_its_own_full_card_only():
    job = Job()
    alerts = GpuAlerts(job.monitor, Devices(), "box", alone=True)
    full = GpuReading(temperature_celsius=90, memory_used_bytes=95, memory_free_bytes=5)
    for _ in range(40):
        job.train(1, seconds=2)
        read(job, dict.fromkeys(CARDS, full))
        firing = alerts.firing(job.now)
    assert sorted((each.name, each.get("gpu")) for each in firing) == [
        ("GpuMemoryHigh", "0"),
        ("GpuTemperatureHigh", "0"),
    ]
