"""People append job after job to one `nohup.out`. Each run has its own process's lines, and no others."""

import pytest

from support.exporter import wait_for
from support.pushes import api
from support.scripts import needs_new_kernel, script

pytestmark = needs_new_kernel
NOHUP = "nohup python train.py --lr {} >> nohup.out 2>&1 &"
OLD = "".join(f"step {n} loss {'nan' if n > 250 else 9 / n}\n" for n in range(1, 301)) + (
    'Traceback (most recent call last):\n  File "old.py", line 1\nRuntimeError: CUDA out of memory.\n'
)
BACKWARD = """
    import ctypes, itertools, orders, threading, time
    def work():
        ctypes.CDLL(None).prctl(15, b"pt_autograd_0")  # PyTorch names its threads so, but only with a GPU.
        time.sleep(1000)
    threading.Thread(target=work, daemon=True).start()
    for step in itertools.count():
        orders.obey(step)
"""


def steps_of(host, run):
    return api(host.exporter, "run/points", id=run["id"], tag="loss")["steps"]


def named(host, part, holds=lambda run: run["step"]):
    return wait_for(lambda: [run for name, run in host.runs().items() if part in name and holds(run)])[0]


def test_earlier_jobs_in_the_file_are_not_its_past(host):
    (host.directory / "nohup.out").write_text(OLD * 100)
    host.start(NOHUP.format(1).replace("python", "python -B"))
    host.serve()
    run = host.until()
    assert run["findings"] == [] and steps_of(host, run)[:3] == [1, 2, 3]
    host.order("finish")
    host.until(lambda run: run["state"] == "finished")
    assert host.titles() == [f"Training finished · {run['name']}"]


@pytest.mark.parametrize("line", [NOHUP, "python train.py --lr {} > train.log 2>&1"])
def test_a_relaunch_is_followed_to_its_own_end(host, line):
    host.start(line.format(1))
    host.serve()
    host.until()
    host.order("crash")
    first = host.until(lambda run: run["ended"])
    host.start(line.format(1), "again")
    second = named(host, "train", lambda run: run["id"] != first["id"] and (run["step"] or 0) > 100)
    assert (second["name"], second["state"], second["findings"]) == (first["name"], "running", [])
    host.order("kill", "again")
    assert named(host, "train", lambda run: run["id"] == second["id"] and run["ended"])["cause"] == "host_oom"
    assert host.runs()[first["name"] + "~1"]["cause"] == "cuda_oom"
    if ">>" in line:
        assert steps_of(host, first) == [*range(1, first["step"] + 1)]


@pytest.mark.parametrize("change", ["rename", "unlink"])
def test_a_job_is_followed_when_its_file_is_renamed_or_deleted(host, change):
    host.start(NOHUP.format(1))
    host.serve()
    before, log = host.until(), host.directory / "nohup.out"
    log.rename(log.with_name("exp1.log")) if change == "rename" else log.unlink()
    host.until(lambda run: run["step"] > before["step"] + 30)
    host.order("crash")
    assert host.until(lambda run: run["ended"])["cause"] == "cuda_oom"


def test_two_jobs_that_print_into_one_file_have_no_curve_but_each_its_own_end(host):
    for name in "12":
        host.start(NOHUP.format(name), name)
    host.serve()
    runs = [named(host, f"lr={name}", bool) for name in "12"]
    assert [run["step"] for run in runs] == [None, None]
    wait_for(lambda: len(host.exporter.samples("training_run_gpu_info")) == 2)
    host.order("finish", "1")
    named(host, "lr=1", lambda run: run["ended"])
    host.order("crash", "2")
    assert named(host, "lr=2", lambda run: run["ended"])["cause"] == "cuda_oom"
    assert named(host, "lr=1", bool)["state"] == "finished"


def test_the_other_job_in_the_file_need_not_be_watched(host):
    host.start(NOHUP.format(1), "1")
    host.start(NOHUP.format(2), "2", gpu=False)
    host.serve()
    named(host, "lr=1", bool)
    host.order("finish", "1")
    run = named(host, "lr=1", lambda run: run["ended"])
    assert (run["state"], run["step"], len(host.runs())) == ("finished", None, 1)


def test_jobs_that_share_only_their_standard_error_keep_their_curves(host):
    for name in "12":
        host.start(NOHUP.format(name).replace(">> nohup.out 2>&1", f"> {name}.log 2>> errors.log"), name)
    host.serve()
    for name in "12":
        named(host, f"lr={name}", lambda run: run["step"])
    host.order("finish", "1")
    assert named(host, "lr=1", lambda run: run["ended"])["state"] == "finished"
    host.order("crash", "2")
    assert named(host, "lr=2", lambda run: run["ended"])["cause"] == "cuda_oom"
    assert len(host.runs()) == 2


def test_a_job_that_has_run_a_backward_pass_is_a_run_before_its_first_loss(host):
    script(host.directory, BACKWARD, "quiet.py")
    host.start("python quiet.py > quiet.log 2>&1")
    host.serve()
    host.until(bool)
    host.exporter.wait_value(1, "training_run_gpu_info")
    host.order("crash")
    assert host.until(lambda run: run["ended"])["cause"] == "cuda_oom"
