"""Each trainer of a script is judged by its own end, whatever the shell's exit status says."""

import os
import subprocess
import sys

import psutil
import pytest

from support.exporter import TRAINMON, trainmon, wait_for
from support.printed import write
from support.pushes import Pusher, api
from support.runs import states, wait_states
from support.scripts import needs_new_kernel, printing_trainer, script
from trainmon.detect.same_points import LossSample
from trainmon.jobs.logs import JobLogs
from trainmon.sources.host.namespace import pid_space

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")

# It stands in for a kernel before 6.15, when the shell collects its child before we have looked.
OLD_KERNEL = """
from trainmon.sources.host import jobs
jobs.Process._wait_status = lambda self: None
"""
SCRIPTS = ["{} 2>&1 | tee log", "{}; echo done", "{} & wait", "{} >log 2>&1; echo done", "{} | tee log | cat"]


def run_script(directory, text, *options, kernel="new", name=("--name", "r")):
    text = f"T='{printing_trainer(directory)}'; {text}"
    first = OLD_KERNEL if kernel == "old" else ""
    done = trainmon("run", *name, *options, "bash", "-c", text, cwd=directory, first=first, timeout=60)
    assert "trainmon/wrapper" not in done.stderr, done.stderr
    return done


def results(exporter):
    """Return each run's state, step and cause, the oldest first."""
    runs = [api(exporter, "run", name=name) for name in states(exporter)]
    return [(run["state"], run["step"], run["cause"]) for run in sorted(runs, key=lambda run: run["began"])]


@needs_new_kernel
@pytest.mark.parametrize("text", SCRIPTS)
@pytest.mark.parametrize(("end", "at"), [("SIGKILL", 25), ("SIGSEGV", 60)])
def test_a_killed_trainer_fails_though_its_shell_succeeds(exporter, tmp_path, text, end, at):
    assert run_script(tmp_path, text.format(f"$T --end {end} --at {at}")).returncode == 0
    ((state, step, cause),) = results(exporter)
    assert (state, step, cause == "host_oom") == ("failed", at, end == "SIGKILL")


@pytest.mark.parametrize("kernel", ["new", "old"])
@pytest.mark.parametrize("text", SCRIPTS)
def test_a_crash_fails_and_a_finish_finishes_on_any_kernel(exporter, tmp_path, text, kernel):
    run_script(
        tmp_path,
        text.format("$T --end oom") + "; " + text.format("$T --lr 2").replace("log", "log2"),
        kernel=kernel,
    )
    assert results(exporter) == [("failed", 60, "cuda_oom"), ("finished", 60, None)]


@pytest.mark.parametrize("text", ["{} 2>&1 | tee log", "{{ {}; echo done; }} 2>/dev/null"])
def test_with_no_proof_the_message_states_the_facts(exporter, tmp_path, text):
    run_script(tmp_path, "exec 2>/dev/null; " + text.format("$T --end SIGKILL --at 25"), kernel="old")
    assert results(exporter) == [("ended", 25, None)]


def test_each_trainer_of_a_loop_has_its_own_outcome(exporter, tmp_path):
    run_script(tmp_path, "for a in '--lr 1' '--lr 2 --end oom --at 30' '--lr 3'; do $T $a; done")
    assert results(exporter) == [("finished", 60, None), ("failed", 30, "cuda_oom"), ("finished", 60, None)]
    assert [api(exporter, "run", name=name)["config"]["lr"] for name in ("r~1", "r~2", "r")] == [1, 2, 3]


def by_rate(exporter):
    """Return each run's learning rate, state and cause."""
    runs = [api(exporter, "run", name=name) for name in states(exporter)]
    return sorted((float(run["config"]["lr"]), run["state"], run["cause"]) for run in runs)


@needs_new_kernel
@pytest.mark.parametrize("name", [(), ("--name", "r")], ids=["own names", "one name"])
@pytest.mark.parametrize("prints", [0, 1])
@pytest.mark.parametrize("glue", [";", "&", ">$lr.log 2>&1 &"])
def test_each_trainer_with_a_client_is_one_run(exporter, tmp_path, glue, prints, name):
    trainer = f"$T --client 1 --prints {prints} --pause 0.03 --lr $lr"
    ends = "$([ $lr = 2 ] && echo --at 40 --end SIGKILL)"
    run_script(tmp_path, f"for lr in 1 2 3; do {trainer} {ends} {glue} done; wait", name=name)
    assert by_rate(exporter) == [(1, "finished", None), (2, "failed", "host_oom"), (3, "finished", None)]


WORKERS = """
import multiprocessing, os, sys, time, trainmon

def train(name, end="", steps=40, meanwhile=None):
    trainmon.init(name, total_steps=steps)
    for step in range(1, steps + 1):
        trainmon.log({"loss": float("nan") if end == "nan" and step > 10 else 3 / step}, step)
        time.sleep(0.05)
        if step == 20 and meanwhile:
            meanwhile()
        if step == 20 and end == "kill":
            os.kill(os.getpid(), 9)
    trainmon.finish()

def workers(*each):
    started = [multiprocessing.Process(target=train, args=arguments) for arguments in each]
    for worker in started:
        worker.start()
        time.sleep(0.5)
    for worker in started:
        worker.join()

def prints():
    for step in range(1, 61):
        print(f"step {step}/60 loss {3 / step:.4f}")
        time.sleep(0.05)
        if step == 50:
            workers(("eval",))

exec(sys.argv[1])
"""


def run_workers(directory, code, *options):
    text = f"exec {sys.executable} {script(directory, WORKERS, 'job.py')} '{code}'"
    return run_script(directory, text, *options, name=())


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('workers(("a", "kill"))', {"a": "failed"}),
        ('workers(("a",), ("b", "kill"))', {"a": "finished", "b": "failed"}),
        ('train("a", "kill", 40, lambda: workers(("eval",)))', {"a": "failed", "eval": "finished"}),
    ],
    ids=["one", "two", "an evaluator"],
)
def test_a_programs_exit_status_is_not_its_workers(exporter, tmp_path, code, expected):
    run_workers(tmp_path, code)
    wait_states(exporter, expected)


def test_an_evaluators_client_does_not_take_the_trainers_run(exporter, tmp_path):
    run_workers(tmp_path, "prints()")
    assert results(exporter) == [("finished", 60, None), ("finished", 40, None)]


def test_one_workers_nan_does_not_stop_another(exporter, tmp_path):
    code = 'workers(("a", "nan", 100), ("b", "", 100))'
    run_workers(tmp_path, code, "--stop-on", "non_finite", "--notify", "off")
    assert api(exporter, "run", name="b")["state"] == "finished"


def test_a_restart_of_several_folds_leaves_the_failed_one_as_it_was(exporter, tmp_path):
    code = 'is_first = not os.path.exists("once"); open("once", "w"); train("a"); '
    run_workers(
        tmp_path,
        code + 'train("b", "", 40, lambda: is_first and os.kill(os.getpid(), 15))',
        "--restarts",
        "1",
    )
    assert states(exporter) == {"a": "finished", "a~1": "finished", "b": "finished", "b~1": "failed"}
    assert api(exporter, "run", name="b~1")["attempt"] == 1


@needs_new_kernel
def test_clients_that_tell_no_ancestors_are_told_apart_on_the_exporters_host(exporter, tmp_path):
    trainer = "TRAINMON_PARENT_PIDS= $T --client 1 --pause 0.05"
    run_script(tmp_path, f"{trainer} --lr 1 & {trainer} --lr 2 --at 30 --end SIGKILL & wait", name=())
    assert by_rate(exporter) == [(1, "finished", None), (2, "failed", "host_oom")]


def test_a_client_is_no_attempt_of_the_trainer_before_it(exporter, tmp_path):
    run_script(tmp_path, "$T --lr 1 --end oom; sleep 4; $T --lr 2 --client 1")
    assert by_rate(exporter) == [(1, "failed", "cuda_oom"), (2, "finished", None)]


def test_each_trainer_behind_a_remote_launcher_is_one_run(exporter, tmp_path):
    """Behind `srun`, a client's process is on another host."""
    remote = "import runpy, sys, trainmon.client.sender as s; s.pid_space = lambda: 'other'; sys.argv.pop(0)"
    start = script(tmp_path, remote + "; runpy.run_path('train.py')", "remote.py")
    trainer = f"TRAINMON_PARENT_PIDS= {sys.executable} {start} train.py --client 1 --pause 0.03"
    run_script(tmp_path, f"for a in '--lr 1' '--lr 2 --end oom' '--lr 3'; do {trainer} $a; done", name=())
    assert by_rate(exporter) == [(1, "finished", None), (2, "failed", "cuda_oom"), (3, "finished", None)]


@needs_new_kernel
@pytest.mark.parametrize(
    "start",
    ["os.system(each)", "subprocess.run(each.split(), preexec_fn=lambda: time.sleep(0.3))"],
    ids=["through a shell", "slow between fork and exec"],
)
def test_each_trainer_that_a_python_program_starts_has_its_own_outcome(exporter, tmp_path, start):
    sweep = script(
        tmp_path, f"import os, subprocess, sys, time\nfor each in sys.argv[1:]: {start}", "sweep.py"
    )
    trainers = '"$T --lr 1 --pause 0.06" "$T --lr 2 --end oom" "$T --lr 3"'
    run_script(tmp_path, f"{sys.executable} {sweep} {trainers}")
    assert by_rate(exporter) == [(1, "finished", None), (2, "failed", "cuda_oom"), (3, "finished", None)]


def test_trainers_side_by_side_behind_tee_keep_their_own_curves(exporter, tmp_path):
    trainer = "$T --pause 0.05 --steps $((lr * 30)) --nan $((lr * 40 - 20)) --lr $lr"
    run_script(tmp_path, f"for lr in 1 3; do {trainer} 2>&1 | tee $lr.log & done; wait")
    runs = [api(exporter, "run", name=name) for name in states(exporter)]
    found = sorted((run["config"]["lr"], run["step"], run["health"]) for run in runs)
    assert found == [(1, 30, "critical"), (3, 90, "ok")]


@pytest.mark.parametrize("text", ["$T >log 2>&1; cat log; sleep 1", "$T >log 2>&1 & tail -f log --pid $!"])
def test_a_log_that_the_script_shows_is_no_second_training(exporter, tmp_path, text):
    run_script(tmp_path, f"touch log; {text}; {sys.executable} -c 'import time; time.sleep(0.3)'")
    assert results(exporter) == [("finished", 60, None)]


def test_a_bar_on_standard_error_gives_the_steps_of_the_losses_in_a_file(exporter, tmp_path):
    job = """
        import sys, time
        time.sleep(0.5)
        for step in range(1, 61):
            print(f"\\r {step * 100 // 60}%|#| {step}/60 [00:01<00:01, 9.0it/s]", end="", file=sys.stderr)
            time.sleep(0.02)
            if step % 20 == 0:
                print({"loss": 9 / step, "grad_norm": 1.0, "learning_rate": 0.1, "epoch": step / 60})
    """
    run_script(tmp_path, f"{sys.executable} {script(tmp_path, job, 'job.py')} >log; echo done")
    assert results(exporter) == [("finished", 60, None)]
    assert api(exporter, "run/points", name="r", tag="train/loss")["count"] == 3


def test_a_script_that_waits_after_its_trainer_has_not_stalled(serve, monkeypatch, tmp_path):
    exporter = serve("--stall-after", 0.5)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    done = run_script(tmp_path, "$T; sleep 8", "--stop-on", "stall")
    assert (done.returncode, api(exporter, "run", name="r")["findings"]) == (0, [])


def test_a_script_in_the_background_is_followed_to_its_last_trainer(exporter, tmp_path):
    run_script(tmp_path, "{ $T --lr 1; sleep 4; $T --lr 2 --end oom; } >log 2>&1 &")
    wait_states(exporter, {"r~1": "finished", "r": "failed"})


def test_a_trainer_that_its_script_resumes_is_one_run(exporter, tmp_path):
    job = """
        import os, time
        first = 31 if os.path.exists("saved") else 1
        for step in range(first, first + 30):
            print(f"step {step}/60 loss {3 / step:.4f}")
            time.sleep(0.02)
        open("saved", "w")
        assert step == 60
    """
    run_script(tmp_path, f"until {sys.executable} {script(tmp_path, job, 'job.py')} --lr 1; do :; done")
    assert (states(exporter), api(exporter, "run", name="r")["attempt"]) == ({"r": "finished"}, 2)


def test_a_resume_may_be_heard_of_before_the_crash(exporter):
    first = Pusher(exporter, launcher=True, process={"pid": 2**22 + 1, "space": pid_space()})
    second = Pusher(exporter, client="d", launcher=True, first_launcher="c")
    first.train(range(1, 20))
    second.push()
    first.train(range(20, 31), trainer_exited=True)
    second.train(range(31, 41))
    first.push(trainer_exited=True, end={"outcome": "failed"})
    second.train(range(41, 61), end={"outcome": "finished"})
    assert (states(exporter), api(exporter, "run", name="r")["attempt"]) == ({"r": "finished"}, 2)


def test_a_script_that_is_restarted_mixes_no_trainers(exporter, tmp_path):
    second = "$T --lr 2 $([ -e once ] || { touch once; echo --end SIGTERM; })"
    run_script(tmp_path, f"set -e; $T --lr 1; {second}", "--restarts", "1")
    assert [each[:2] for each in by_rate(exporter)] == [
        *[(1, "finished")] * 2,
        (2, "failed"),
        (2, "finished"),
    ]


def test_a_trainer_that_dies_before_its_first_step_is_known_by_the_next(exporter, tmp_path):
    run_script(tmp_path, "$T --steps 1 --pause 0.5 --end oom; $T --lr 2")
    assert sorted(each[::2] for each in results(exporter)) == [("failed", "cuda_oom"), ("finished", None)]


@needs_new_kernel
@pytest.mark.parametrize("output", [">{}.log 2>&1", ""], ids=["a file each", "one output"])
def test_trainers_side_by_side_do_not_share_a_crash(exporter, tmp_path, output):
    first, second = output.format("a"), output.format("b")
    run_script(
        tmp_path, f"$T --pause 0.05 {first} & $T --lr 2 --pause 0.05 --at 25 --end SIGKILL {second} & wait"
    )
    assert sorted(each[::2] for each in results(exporter)) == [("failed", "host_oom"), ("finished", None)]


@needs_new_kernel
@pytest.mark.parametrize(
    "text",
    [
        "$T --end caught; echo done",
        "$T; $P -c 'import time; time.sleep(0.3); 1 / 0' || true",
        "$P -c 'import time; time.sleep(0.3); 1 / 0'; $T",
        "$P -c 'import time; time.sleep(0.3); 1 / 0' >monitor.log 2>&1 & $T",
        "$T --at 20 | tee log",
    ],
    ids=["caught", "a plot", "a download", "a monitor", "early stop"],
)
def test_a_trainer_that_exits_with_0_has_finished(exporter, tmp_path, text):
    run_script(tmp_path, f"P={sys.executable}; {text}")
    assert states(exporter) == {"r": "finished"}


@pytest.mark.parametrize("then", ["& wait", f"; {sys.executable} -c 'import time; time.sleep(0.5)'"])
def test_a_program_that_dies_before_it_trains_is_no_success(exporter, tmp_path, then):
    job = script(tmp_path, "import time; time.sleep(0.5); raise ValueError('bad')", "job.py")
    run_script(tmp_path, f"{sys.executable} {job} >t.log 2>&1 {then}")
    assert results(exporter) == [("failed", None, "python_exception")]


@needs_new_kernel
@pytest.mark.parametrize(
    "text",
    [
        "$P -c 'import os, sys; os.system(sys.argv[1])' \"$T --pause 0.08 {}\"",
        "$T --pause 0.08 {} | $P -uc 'for l in open(0): print(l)' >log",
        "$T --pause 0 {} | $P -uc 'for l in open(0): print(l)' >log",  # It is gone when its lines are read.
    ],
)
@pytest.mark.parametrize(
    ("end", "state"),
    [("--at 25 --end SIGKILL", "ended"), ("--at 9 --end oom 2>&1", "failed"), ("", "finished")],
)
def test_the_0_of_a_program_around_the_trainer_is_no_finish(exporter, tmp_path, text, end, state):
    run_script(tmp_path, f"P={sys.executable}; exec 2>/dev/null; " + text.format(end))
    assert states(exporter) in ({"r": state}, {"r": "failed"} if end else None)


def test_a_later_launch_that_does_not_train_announces_no_success(exporter, tmp_path):
    run_script(tmp_path, "$T --end oom; $T --steps 1 --pause 0.5 >/dev/null")
    assert results(exporter) == [("failed", 60, "cuda_oom")]


def test_one_trainers_nan_does_not_stop_another_beside_it(exporter, tmp_path):
    done = run_script(tmp_path, "$T --pause 0.1 & $T --pause 0.1 --nan 15 & wait", "--stop-on", "non_finite")
    assert (done.returncode, done.stdout.count("step 60/60")) == (0, 2)


def test_short_programs_beside_the_trainer_cost_no_descriptors(exporter, tmp_path):
    count = "ls /proc/$PPID/fd | wc -l >>counts"
    helpers = "for n in $(seq 12); do { sha1sum <(sleep 0.1) & sha1sum <(sleep 0.1) & wait; } >sums; done"
    done = run_script(tmp_path, f"$T --end wait & sleep 1; {count}; ({helpers}); {count}; touch go; wait")
    before, after = map(int, (tmp_path / "counts").read_text().split())
    assert (after < before + 6, "Traceback" in done.stderr, states(exporter)) == (
        True,
        False,
        {"r": "finished"},
    )


def test_a_killed_watcher_is_replaced(exporter, tmp_path):
    job = script(
        tmp_path,
        """
        import os, time
        for step in range(1, 1200):
            print(f"step {step} loss {3 / step}")
            time.sleep(0.05)
            if os.path.exists("go"):
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        """,
    )
    command = [*TRAINMON, "run", "--name", "r", sys.executable, job]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as front:
        wait_for(lambda: exporter.value("training_step"))
        (watcher,) = psutil.Process(front.pid).children()
        watcher.kill()
        step = exporter.value("training_step")
        wait_for(lambda: exporter.value("training_step") > step + 20)
        (tmp_path / "go").touch()
        output = front.communicate(timeout=60)[0]
    wait_states(exporter, {"r": "failed"})
    assert (front.returncode, results(exporter)[0][2], b"was killed" in output) == (1, "cuda_oom", True)


@pytest.mark.parametrize("client", [0, 1])
def test_a_watcher_that_is_killed_in_a_loop_leaves_the_earlier_result_alone(exporter, tmp_path, client):
    text = f"T='{printing_trainer(tmp_path)} --client {client}'; $T; $T --lr 2 --end oom --pause 0.1"
    with subprocess.Popen([*TRAINMON, "run", "--name", "r", "bash", "-c", text], cwd=tmp_path) as front:
        wait_states(exporter, {"r~1": "finished", "r": "running"})
        wait_for(lambda: (api(exporter, "run", name="r")["step"] or 0) > 2)
        (watcher,) = psutil.Process(front.pid).children()
        watcher.kill()
    wait_states(exporter, {"r~1": "finished", "r": "failed"})


@pytest.mark.parametrize("case", ["own", "begun earlier", "scheduled"])
def test_lightnings_table_is_the_jobs_if_no_other_could_have_begun_it(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    logs, home = JobLogs(LossSample()), tmp_path / "lightning_logs/version_0"
    logs.add_program(["python", "t.py"], os.getpid())
    write(home / "hparams.yaml", "{}\n")
    write(home / "metrics.csv", "epoch,step,train_loss\n0,49,nan\n0,99,nan\n")
    for file in home.iterdir():
        shift = -60 if (case, file.name) == ("begun earlier", "hparams.yaml") else 1
        os.utime(file, (file.stat().st_mtime + shift,) * 2)
    if case == "scheduled":
        monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert logs.find([]) == [[str(home)]] * (case == "own")
    assert logs.is_guessed(str(home))


# The first trainer exits, and the second starts, between our look for exits and our look for new programs.
HELD_UP = """
import os, time
from trainmon.wrapper.programs import Programs
started = Programs.started
def start_late(programs, **options):
    if programs.live and programs.live[0].seconds > 1.2 and not os.path.exists("go"):
        open("go", "w").close()
        while not programs.live[0].process.has_exited():
            time.sleep(0.01)
        time.sleep(0.15)
    return started(programs, **options)
Programs.started = start_late
"""


def test_a_trainer_that_is_seen_before_the_last_ones_exit_is_a_run_of_its_own(exporter, tmp_path):
    text = f"T='{printing_trainer(tmp_path)} --steps 20'; $T --lr 1 --end wait; $T --lr 2 --pause 0.05; true"
    trainmon("run", "--name=r", "bash", "-c", text, cwd=tmp_path, first=HELD_UP)
    assert list(states(exporter).values()) == ["finished"] * 2
