"""Real jobs beside each other: none is joined to another's log, blamed for it, or stopped by it."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.exporter import TRAINMON, Exporter, trainmon, wait_for
from support.pushes import Pusher, api
from support.runs import healths, messages, states, wait_states
from support.scripts import needs_new_kernel, printing_trainer, running_first, script

TESTS = Path(__file__).parents[1]
RUN = [*TRAINMON, "run", "--name", "r"]


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def shell(tmp_path):
    """Starts a shell in which `$T` is a trainer that prints. Each job that waits for it gets its `go`."""
    started, trainer = [], printing_trainer(tmp_path)

    def start(text, under=()):
        started.append(subprocess.Popen([*under, "bash", "-c", f"T='{trainer}'; {text}"], cwd=tmp_path))
        return started[-1]

    yield start
    (tmp_path / "go").touch()
    for each in started:
        each.wait(60)


def test_a_job_is_not_stopped_for_the_nan_of_one_with_the_same_seed(watching, shell, logs, tmp_path):
    exporter = watching("--logdir", logs)
    healthy = shell("$T --steps 99 --at 60 --end wait", under=[*RUN, "--stop-on", "non_finite"])
    shell("$T --steps 99 --at 60 --nan 40 --pause 0.05 --end wait >logs/other.log")
    wait_for(lambda: healths(exporter) == {"r": "ok", "other": "critical"})
    (tmp_path / "go").touch()
    assert (healthy.wait(60), states(exporter)["r"], healths(exporter)["r"]) == (0, "finished", "ok")


def test_a_crash_is_reported_though_another_job_has_begun_alike(watching, shell, logs):
    exporter = watching("--logdir", logs, "--stall-after", 4)
    shell("$T --steps 99 --at 60 --end wait", under=RUN)
    exporter.wait_value(60, "training_step", run="r")
    shell("$T --steps 99 --at 40 --pause 0.05 --end oom >logs/other.log 2>&1")
    wait_for(lambda: states(exporter).get("other") == "failed")
    assert api(exporter, "run", name="r")["cause"] is None


def test_a_log_behind_tee_is_attached_to_the_job_that_writes_it(watching, shell, logs, tmp_path):
    exporter = watching("--logdir", logs)
    job = """
        import os, time, trainmon
        trainmon.init("r")
        for step in range(1, 1200):
            trainmon.log({"loss": 2.0}, step)
            print(f"step {step} loss 2.0", flush=True)
            time.sleep(0.05)
            if os.path.exists("go"):
                break
    """
    shell(f"{sys.executable} {script(tmp_path, job, 'job.py')} | tee logs/any.log >/dev/null")
    expected = [{"path": str(logs / "any.log"), "reason": "process"}]
    wait_for(lambda: "r" in states(exporter) and api(exporter, "run", name="r")["logs"] == expected)
    assert states(exporter).keys() == {"r"}


def test_each_job_of_a_loop_into_one_log_has_its_own_outcome(watching, shell, logs):
    exporter = watching("--logdir", logs, "--stall-after", 4)
    shell(
        "for a in '' '--lr 2 --at 30 --end oom' '--lr 3'; do $T --pause 0.03 $a; done >>logs/nohup.out 2>&1"
    )
    expected = {"nohup~1": "finished", "nohup~2": "failed", "nohup": "finished"}
    wait_states(exporter, expected)
    exporter.restart()
    wait_states(exporter, expected)


def test_a_crash_is_told_though_another_job_appends_to_the_same_log(watching, bots, shell, logs):
    watching("--logdir", logs)
    log = ">>logs/nohup.out 2>&1"
    shell(f"$T --steps 200 --pause 0.05 {log} & $T --steps 200 --at 60 --pause 0.05 --end oom {log} & wait")
    wait_for(lambda: bots.about("GPU memory ran out"))


def test_a_long_evaluation_is_neither_a_stall_nor_an_end(watching, shell, logs, tmp_path):
    exporter = watching("--logdir", logs, "--stall-after", 1)
    shell("$T --total 0 --end wait >logs/train.log")
    exporter.wait_value(60, "training_step")
    time.sleep(4)  # A log with a total would have stalled after 2.5 s.
    assert states(exporter) == {"train": "running"}


SWEEP_JOB = """
import math, os, sys, time
sys.path.insert(0, {tests!r})
from pathlib import Path
from support.events import EventFile

def job(number):
    os.dup2(os.open(f"logs/slurm-{{number}}.out", os.O_WRONLY | os.O_CREAT), 1)
    file = EventFile(Path(f"logs/job{{number}}"), time.time(), os.getpid())
    for step in range(1, 61):
        loss = 3 / step**0.3 - max(0, step - 12) * number / 1e4  # They differ only after the warm-up.
        loss = math.nan if number == 7 and step > 50 else loss
        print(f"step {{step}}/60 loss {{loss:.4f}}", flush=True)
        file.log(step, time.time(), {{"train/loss": loss}})
        time.sleep(0.1)
    while not os.path.exists("go"):
        time.sleep(0.2)
    os._exit(0)

for number in range(60):
    if not os.fork():
        job(number)
for _ in range(60):
    os.wait()
"""


def test_a_sweep_of_sixty_jobs_with_one_seed_is_sixty_runs_live_and_afterwards(serve, shell, logs, tmp_path):
    exporter = serve("--logdir", logs)
    sweep = shell(f"{sys.executable} {script(tmp_path, SWEEP_JOB.format(tests=str(TESTS)), 'sweep.py')}")
    expected = {f"job{number}": "critical" if number == 7 else "ok" for number in range(60)}

    def is_right(exporter):
        runs = api(exporter, "overview")["runs"]
        return healths(exporter) == expected and all(run["step"] == 60 for run in runs)

    wait_for(lambda: is_right(exporter), timeout=60)
    (tmp_path / "go").touch()
    sweep.wait(60)
    later = serve("--logdir", logs)
    wait_for(lambda: is_right(later), timeout=60)

    def paths(exporter):
        return [log["path"] for log in api(exporter, "run", name="job7")["logs"]]

    wait_for(lambda: paths(exporter) == paths(later) == [str(logs / "job7"), str(logs / "slurm-7.out")])


EVENTS_JOB = f"""
import os, socket, sys, time
sys.path.insert(0, {str(TESTS)!r})
from support.events import EventFile

file = EventFile("logs/dir", time.time())
name = f"events.out.tfevents.{{int(time.time())}}.{{socket.gethostname()}}.{{os.getpid()}}.0"
file.path = file.path.rename(file.path.with_name(name))
file.log(0, time.time(), {{"parameters": 7}})
time.sleep(1)
for step in range(1, 1 + int(sys.argv[2])):
    if not os.path.exists("go"):
        file.log(step, time.time(), {{"train/loss": float(sys.argv[1]) / step}})
        time.sleep(0.1)
if sys.argv[3:]:
    file.log(step, time.time(), {{"train/train_runtime": 1, "train/train_loss": 9}})
"""


def test_a_job_is_not_stopped_for_another_that_writes_into_its_directory(watching, start, logs, tmp_path):
    exporter = watching("--logdir", logs)
    start(EVENTS_JOB, "nan", 600)
    wait_for(lambda: healths(exporter) == {"dir": "critical"})
    assert start(None, 2, 50, under=[*RUN, "--stop-on", "non_finite"]).wait(60) == 0
    assert healths(exporter)["dir"] == "critical"


def test_a_job_that_names_its_directory_late_takes_no_other_jobs_run(watching, start, logs):
    exporter = watching("--logdir", logs)
    start(EVENTS_JOB, "nan", 600)
    wait_for(lambda: healths(exporter) == {"dir": "critical"})
    started, second = time.time(), start(EVENTS_JOB, 2, 600)
    wait_for(lambda: "shared_logdir" in str(api(exporter, "run", name="dir")["findings"]))
    details = {"launcher": True, "started": started, "process": {"pid": second.pid}}
    Pusher(exporter, "r", log_dirs=[str(logs / "dir")], **details).push()
    assert healths(exporter) == {"dir": "critical", "r": "ok"}


@needs_new_kernel
def test_a_resume_that_goes_on_in_the_same_log_is_the_next_attempt(watching, shell, logs):
    exporter = watching("--logdir", logs)
    rest = (
        "for n in range(31, 61): print(f'step {n}/60 loss {3 / n**0.3:.4f}'); __import__('time').sleep(0.05)"
    )
    shell(
        f'{{ $T --at 30 --pause 0.1 --end oom; sleep 0.6; {sys.executable} -uc "{rest}"; }} >logs/a.log 2>&1'
    )
    wait_states(exporter, {"a": "finished"})
    run = api(exporter, "run", name="a")
    assert (run["attempt"], "GPU memory ran out" in str(run["findings"])) == (2, True)


def test_a_log_that_the_next_job_writes_over_replaces_no_run(watching, shell, logs):
    exporter = watching("--logdir", logs)
    shell("for lr in 1 2; do $T --lr $lr --pause 0.05 >logs/a.log 2>&1; done").wait(60)
    wait_for(lambda: states(exporter).get("a") == "finished" and "a~1" in states(exporter))
    assert api(exporter, "run", name="a")["attempt"] == 1


def test_a_new_launch_leaves_the_earlier_run_in_its_directory_alone(watching, start, logs):
    exporter = watching("--logdir", logs)
    start(EVENTS_JOB, 1, 10, "finish").wait(60)
    wait_states(exporter, {"dir": "finished"})
    first = api(exporter, "run", name="dir")["id"]
    start(None, 5, 20, under=RUN).wait(60)
    assert states(exporter) == {"dir": "finished", "r": "finished"}
    assert [api(exporter, "run", **key)["step"] for key in ({"id": first}, {"name": "r"})] == [10, 20]


@needs_new_kernel
def test_a_later_programs_error_does_not_undo_a_finish_nor_does_a_restart(watching, shell, logs):
    exporter = watching("--logdir", logs)
    later = f"until [ -e later ]; do sleep 0.1; done; sleep 2; {sys.executable} -c 1/0"
    job = shell(f"($T --pause 0.05 --end wait; {later}) >logs/train.log 2>&1")
    try:
        wait_for(lambda: exporter.value("training_host_memory_bytes"))  # It has found the process.
        (logs.parent / "go").touch()
        wait_states(exporter, {"train": "finished"})
    finally:
        (logs.parent / "later").touch()
    job.wait(60)
    for _ in range(2):
        wait_for(lambda: states(exporter) and "Zero" in str(api(exporter, "run/console", name="train")))
        assert states(exporter) == {"train": "finished"}
        exporter.restart()


FOLDS = """
import os, time
for fold in range(1, {folds} + 1):
    print(f"Fold {{fold}}")
    for step in range(1, 41):
        print(f"step {{step}}/40 loss", "nan" if fold == 1 and step in {bad} else round(3 / step**0.3 + fold, 4))
        while (fold, step) == ({folds}, 25) and not os.path.exists("go"):
            time.sleep(0.02)
        time.sleep(0.05)
"""


@pytest.mark.parametrize("folds", [1, 2])
def test_one_recovered_nan_stops_no_job_after_a_fold_or_a_restart(watching, start, tmp_path, folds):
    exporter = watching()
    job = start(FOLDS.format(folds=folds, bad=[20]), under=[*RUN, "--stop-on", "non_finite"])
    exporter.wait_value(round(3 / 25**0.3 + folds, 4), "training_loss", run="r")
    exporter.restart()
    (tmp_path / "go").touch()
    assert (job.wait(60), [*states(exporter).values()]) == (0, ["finished"] * folds)


def test_a_restart_does_not_forget_a_ruined_fold(watching, start, tmp_path):
    exporter = watching()
    job = start(FOLDS.format(folds=2, bad=range(30, 41)), under=RUN)
    exporter.wait_value(round(3 / 25**0.3 + 2, 4), "training_loss", run="r")
    exporter.restart()
    (tmp_path / "go").touch()
    assert (job.wait(60), healths(exporter)) == (0, {"r~1": "critical", "r": "ok"})


def test_a_launch_with_other_settings_is_another_run(watching, start):
    exporter = watching()
    job = """
        import sys, trainmon
        trainmon.init("r", config={"lr": float(sys.argv[1])})
        trainmon.log({"loss": 2.0}, 1)
        assert sys.argv[1] != "0.3"
    """
    for rate in (0.3, 0.3, 0.1):
        start(job, rate).wait(60)
    runs = [api(exporter, "run", name=name) for name in ("r~1", "r")]
    assert [(run["config"]["lr"], run["attempt"], run["cause"]) for run in runs] == [
        (0.3, 2, "python_exception"),
        (0.1, 1, None),
    ]


def test_a_restart_keeps_the_traceback_and_the_output_of_the_crash(watching, start):
    exporter = watching()
    job = """
        import os, signal
        print("step 1 loss 2.0")
        if not os.path.exists("tried"):
            open("tried", "w").close()
            print("last words")
            raise RuntimeError("NCCL error: unhandled system error")
    """
    assert start(job, under=[*RUN, "--restarts", "1"]).wait(60) == 0
    exporter.restart()
    console = api(exporter, "run/console", name="r")
    assert "unhandled system error" in console["traceback"]
    assert any("last words" in log["text"] for log in console["logs"])


def test_a_messages_link_and_an_edit_find_the_run_that_has_lost_its_name(watching, bots):
    exporter = watching("--public-url=https://box.example")
    Pusher(exporter, client="first").train(range(1, 9), end={"outcome": "finished"})
    first = api(exporter, "run", name="r")["id"]
    Pusher(exporter, client="second").train(range(1, 5))
    assert exporter.request(f"/api/run/notes?id={first}", b'{"title": "kept"}', "PUT")[0] == 200
    titles = {run["name"]: run["title"] for run in api(exporter, "overview")["runs"]}
    assert (titles["r~1"], bool(titles["r"])) == ("kept", False)
    assert any(text.endswith(f"?id={first}") for text in messages(exporter, bots).values())


@pytest.mark.parametrize(
    ("name", "state", "cause"),
    [
        ("crash-after-last-step.log", "failed", "missing_file"),
        ("detectron2-crash.log", "failed", "python_exception"),
        ("keras-silent-early-stop.log", "finished", None),
    ],
)
def test_an_old_log_ends_as_its_job_did(logs, name, state, cause):
    os.utime(shutil.copy(TESTS / "data/failing" / name, logs), (time.time() - 86400,) * 2)
    (run,) = json.loads(trainmon("inspect", "--json", logs).stdout)["runs"]
    assert (run["state"], run["cause"]) == (state, cause)


def test_a_crash_of_the_night_is_sent_when_the_exporter_is_back(watching, bots, start, tmp_path):
    exporter = watching()
    exporter.stop()
    start("import trainmon; trainmon.init('r'); trainmon.log({'loss': 2.0}, 1); 1 / 0").wait(60)
    (path,) = (tmp_path / "state/trainmon/outcomes").iterdir()
    push = json.loads(path.read_text())
    for each, key in ((push, "sent"), (push, "started"), *((entry, "time") for entry in push["entries"])):
        each[key] -= 8 * 3600
    path.write_text(json.dumps(push))
    exporter.restart()
    assert [*messages(exporter, bots)] == ["Training failed · r"]


FAULTY = """
from trainmon.monitor.run import watchdog
sound = watchdog._process
watchdog._process = lambda run: 1 / 0 if run.name == "odd" else sound(run)
"""


def test_a_fault_in_judging_one_run_costs_only_that_run_and_shows(tmp_path):
    exporter = Exporter(tmp_path / "exporter", "--stall-after", 1, env=running_first(tmp_path, FAULTY))
    try:
        for name in ("odd", "hung"):
            Pusher(exporter, name).train(range(1, 9))
        exporter.wait_value(1, "training_run_state", run="hung", state="stalled")
        assert exporter.value("trainmon_source_up", source="runs") == 0
        assert "cannot judge odd" in str(api(exporter, "overview")["problems"])
    finally:
        exporter.stop()
