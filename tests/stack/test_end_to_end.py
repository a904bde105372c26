"""A real training under `trainmon up`, with the bundle's own intervals. Only the GPUs are stand-ins."""

import os
import subprocess
import sys
import time

from prometheus_client import CollectorRegistry, Gauge, push_to_gateway
from pytest import approx

from support.dashboards import Prometheus, Span, load, unanswered
from support.exporter import wait_for
from support.gpus import StandInGpus
from support.programs import need, need_stack
from support.stack import TIMEOUT, Up, Webhook
from trainmon.up.bundle import BUNDLE

# 14.25 epochs in 71 s: long enough to fill the window of `rate(...[1m])`.
STEPS, STEP_SECONDS, BATCH_SIZE = 1425, 0.05, 32


def test_a_training_run_and_its_gpus_reach_prometheus_and_a_webhook(tmp_path):
    need_stack()
    need("cc")
    gpus = StandInGpus(tmp_path / "gpus", 3)
    for gpu, utilization in enumerate([90, 60, 30]):
        gpus.set(
            gpu, utilization=utilization, temperature=85, total_mib=10_500, reserved_mib=500, used_mib=2500
        )
    (tmp_path / "runs").mkdir()

    with (
        Webhook() as webhook,
        Up(tmp_path, "--logdir=runs", "--webhook-url", webhook.url, env=gpus.env) as stack,
    ):
        stack.wait_until_ready()
        wait_for(lambda: stack.query("dcgm_gpu_temp", by="gpu"), timeout=TIMEOUT)
        assert stack.query("DCGM_FI_DEV_GPU_TEMP > 85") == {}

        gpus.set(1, temperature=86)
        gpus.set(2, used_mib=9100)
        push_as_a_batch_job(stack)
        last, ended = train(stack, tmp_path / "runs")

        check_training(stack, last, ended)
        check_gpus(stack)
        check_dashboard(stack, ended)
        assert stack.query("tokenized_files", by="job") == {"preprocess": 7}
        check_alerts(webhook)


def push_as_a_batch_job(stack):
    registry = CollectorRegistry()
    Gauge("tokenized_files", "Files done.", registry=registry).set(7)
    push_to_gateway(stack.url("exporter"), job="preprocess", registry=registry)


def train(stack, logdir):
    """Run the example. Returns the last values that it printed, and when it printed them."""
    command = [sys.executable, BUNDLE / "examples/train.py", f"--logdir={logdir}"]
    command += [f"--steps={STEPS}", f"--step-seconds={STEP_SECONDS}"]
    env = os.environ | {"TRAINMON_URL": stack.url("exporter")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as training:
        *_, (line, ended) = ((line, time.time()) for line in training.stdout)
    assert training.returncode == 0
    return {name: float(value) for name, value in (pair.split("=") for pair in line.split())}, ended


def by_both_routes(value):
    return {"spiral-files": value, "spiral-pushed": value}


def check_training(stack, last, ended):
    wait_for(lambda: stack.query("training_step", by="run") == by_both_routes(STEPS), timeout=TIMEOUT)
    assert last["loss"] < 0.5  # it has learnt: chance is 0.69
    assert stack.query("training_loss", by="run") == by_both_routes(last["loss"])
    # Event files hold 32-bit floats.
    assert stack.query("training_learning_rate", by="run") == by_both_routes(approx(last["lr"], rel=1e-6))
    assert stack.query("training_epoch_progress", by="run") == by_both_routes(0.25)

    assert stack.query("training_samples_total", by="run") == {"spiral-pushed": STEPS * BATCH_SIZE}
    pace = {"spiral-pushed": approx(BATCH_SIZE / STEP_SECONDS, rel=0.1)}
    assert stack.query("rate(training_samples_total[1m])", by="run", time=ended - 1) == pace
    assert stack.query("training_samples_per_second", by="run", time=ended - 1) == pace


def check_gpus(stack):
    assert stack.query("avg(DCGM_FI_DEV_GPU_UTIL)") == {None: 60}
    assert stack.query("avg(dcgm_gpu_utilization)") == {None: 60}
    for memory in (
        "DCGM_FI_DEV_FB_USED / (DCGM_FI_DEV_FB_USED + DCGM_FI_DEV_FB_FREE) * 100",
        "dcgm_fb_used / (dcgm_fb_used + dcgm_fb_free) * 100",
    ):
        assert stack.query(memory, by="gpu") == approx({"0": 25, "1": 25, "2": 91})
    assert stack.query("DCGM_FI_DEV_GPU_TEMP > 85", by="gpu") == {"1": 86}


def check_dashboard(stack, ended):
    prometheus = Prometheus(stack.url("prometheus"))
    for run in by_both_routes(None):
        empty = unanswered(load("run"), prometheus, Span(ended - 900, ended - 1), [{"run": run}])
        assert not empty & {"State A", "Loss against step A", "Loss against step B", "Learning rate A"}


def check_alerts(webhook):
    wait_for(lambda: len(webhook.alerts) >= 2, timeout=TIMEOUT)
    sent = sorted(
        (alert["labels"]["alertname"], alert["labels"]["gpu"], alert["status"]) for alert in webhook.alerts
    )
    assert sent == [("GpuMemoryHigh", "2", "firing"), ("GpuTemperatureHigh", "1", "firing")]
