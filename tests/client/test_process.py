"""What the client finds out about its process, and how it sees the end."""

import pynvml
import pytest

import trainmon
from support.gpus import StandInGpus, failing
from support.scripts import python, script
from trainmon.client import identity

OOM = 'raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")'
ENDINGS = {
    "plain exit": ("pass", "finished", None),
    "exit 0": ("sys.exit()", "finished", None),
    "exit 3": ("sys.exit(3)", "failed", "none"),
    "short of its total": ("run.update(total_steps=99); raise SystemExit(1)", "ended", None),
    "evaluated by epoch": (
        "run.update(total_steps=99); run.log(step=99); run.log({'val_loss': 1}, 3)",
        "finished",
        None,
    ),
    "uncaught": (OOM, "failed", "cuda_oom"),
    "with": (f"with run: {OOM}", "failed", "cuda_oom"),
    "finally": (f"try: {OOM}\nfinally: trainmon.finish()", "failed", "cuda_oom"),
    "handled": (f"try: {OOM}\nexcept RuntimeError: trainmon.finish()", "finished", None),
    "exit on error": (f"try: {OOM}\nexcept RuntimeError: sys.exit(1)", "failed", "cuda_oom"),
    "exit in finally": ("try: sys.exit(1)\nfinally: trainmon.finish()", "failed", "none"),
    "raised exit in finally": (
        "try: raise SystemExit('diverged')\nfinally: trainmon.finish()",
        "failed",
        "none",
    ),
    "finish at exit": (f"import atexit; atexit.register(trainmon.finish); {OOM}", "failed", "cuda_oom"),
    "a caught exit": ("try: sys.exit(2)\nexcept SystemExit: run.log()", "finished", None),
    "ctrl-c": ("raise KeyboardInterrupt", "ended", None),
    "a child's failure": (f"if os.fork() == 0:\n run.log(samples=9); {OOM}\nos.wait()", "finished", None),
}


def test_endings(exporter, tmp_path):
    for name, (ending, state, cause) in ENDINGS.items():
        begin = (
            f"import os, sys, trainmon\nrun = trainmon.init({name!r})\nrun.log({{'loss': 1}}, samples=1)\n"
        )
        python(script(tmp_path, begin + ending))
        states = [
            each.labels["state"] for each in exporter.samples("training_run_state", run=name) if each.value
        ]
        causes = [each.labels["cause"] for each in exporter.samples("training_failure_info", run=name)]
        assert (name, states, causes) == (name, [state], [cause] if cause else [])
        assert exporter.value("training_samples_total", run=name) == 1


def test_an_evaluation_that_counts_epochs_does_not_move_the_step(exporter):
    with trainmon.init() as run:
        run.log({"loss": 1}, 500)
        run.log({"val_loss": 2}, 3)
    assert (exporter.value("training_step"), exporter.value("training_eval_loss")) == (500, 2)


def test_a_run_that_nothing_holds_ends_at_the_next_init(exporter):
    held = trainmon.init("held")
    trainmon.init("first").log({"loss": 1})
    with held, trainmon.init("second"):
        assert exporter.value("training_run_state", run="first", state="ended") == 1
        assert held.open


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_run_in_a_child_process_is_sent_whole(exporter, tmp_path, method):
    text = f"""
        import multiprocessing, trainmon
        def train():
            trainmon.init("child").log({{"loss": 7}})
        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=train).start()
    """
    python(script(tmp_path, text))
    assert (exporter.value("training_loss"), exporter.value("training_run_state", state="finished")) == (7, 1)


def test_importing_loads_only_the_standard_library(tmp_path):
    text = """
        import sys
        before = set(sys.modules)
        import trainmon
        print(*{name.split(".")[0] for name in sys.modules.keys() - before if name[0] != "_"} - sys.stdlib_module_names)
    """
    assert python(script(tmp_path, text)).stdout == "trainmon\n"


def test_rank_and_name(monkeypatch):
    def name(given=None, **env):
        with monkeypatch.context() as patch:
            patch.setattr(identity, "_unnamed_runs", 0)
            for key, value in env.items():
                patch.setenv(key, value)
            return identity.name_of_run(given), identity.rank()

    torchrun = {"MASTER_ADDR": "node1", "MASTER_PORT": "29500"}
    first, second = name(RANK="0", **torchrun), name(RANK="5", SLURM_PROCID="1", **torchrun)
    assert (first[0], second[1]) == (second[0], 5)
    assert first[0] != name(MASTER_ADDR="node1", MASTER_PORT="29501")[0]
    assert name(SLURM_PROCID="3", SLURM_JOB_ID="77")[0].endswith("-77")
    assert name("mine", TRAINMON_RUN="passed", RANK="x") == ("mine", 0)
    assert (
        name(TRAINMON_RUN="passed")[0]
        == name("mine", TRAINMON_RUN="passed", TRAINMON_RUN_FIXED="1")[0]
        == "passed"
    )


def test_gpus_are_found_without_cuda_and_written_to_event_files(tmp_path):
    gpus = StandInGpus(tmp_path / "nvml", 4)
    path = script(tmp_path, "from trainmon.client.gpus import own_gpus\nprint(*own_gpus())")
    for env, expected in [
        ({}, []),
        ({"LOCAL_RANK": "2"}, [2]),
        ({"CUDA_VISIBLE_DEVICES": "3,1", "LOCAL_RANK": "1"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "3", "SLURM_LOCALID": "2"}, [3]),
        ({"CUDA_VISIBLE_DEVICES": f"{gpus.uuid(2)},0,-1,1"}, [2, 0]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
    ]:
        assert python(path, env=gpus.env | env).stdout.split() == [*map(gpus.uuid, expected)]
    gpus.partition(3, {"id": 2, "profile": "3g.40gb", "uuid": "MIG-7"})
    assert python(path, env=gpus.env | {"CUDA_VISIBLE_DEVICES": "MIG-7"}).stdout.split() == [gpus.uuid(3)]
    # CUDA does not count a GPU that it may not open.
    gpus.set(0, uuid=failing(pynvml.NVML_ERROR_NO_PERMISSION))
    assert python(path, env=gpus.env | {"LOCAL_RANK": "0"}).stdout.split() == [gpus.uuid(1)]
    text = """
        import trainmon
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        with trainmon.init(log_dir="logs") as run:
            while not run._sender.details.get("gpus"):
                pass
            run.log({"loss": 1})
        run._event_files.close(30)
        print(*sorted(EventAccumulator(str(run.log_dir)).Reload().Tags()["scalars"]))
    """
    tags = python(script(tmp_path, text), env=gpus.env | {"CUDA_VISIBLE_DEVICES": "0"}).stdout.split()
    assert tags == ["gpu/1/memory_used_mib", "gpu/1/temperature_celsius", "gpu/1/utilization_percent", "loss"]


def test_open_runs_share_one_wait_at_exit(tmp_path):
    text = """
        import trainmon
        from trainmon.client.sender import Sender
        Sender.close, Sender.wait = lambda *_: print("close"), lambda _: print("wait")
        runs = [trainmon.init(name) for name in "ab"]
    """
    assert python(script(tmp_path, text)).stdout.split() == ["close", "close", "wait", "wait"]
