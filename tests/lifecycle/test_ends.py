"""No bad end reads as success. Each case is a real process."""

import os
import signal
import subprocess
import sys

import pytest

from support.exporter import TRAINMON, trainmon, wait_for
from support.pushes import api
from support.runs import messages, states, wait_states
from support.scripts import python, script

OOM = 'raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")'
TRAIN = """
import os, signal, sys, time, trainmon
run = trainmon.init("r", total_steps=20)
for step in range(1, 21):
    run.log({"loss": 1 / step}, step)
    time.sleep(0.002)
"""
RUN = [*TRAINMON, "run"]


@pytest.mark.parametrize("phase", ["checkpoint", "", "paused"])
def test_a_job_that_is_killed_after_its_last_step_has_failed(watching, bots, start, phase):
    exporter = watching()
    job = start(TRAIN + f"run.set_phase({phase!r}); input()")
    exporter.wait_value(20, "training_step")
    wait_for(
        lambda: (
            api(exporter, "run", name="r")["phase"] == phase and exporter.value("training_host_memory_bytes")
        )
    )
    job.kill()
    job.wait()
    wait_states(exporter, {"r": "failed"})
    assert (exporter.value("training_run_health"), [*messages(exporter, bots)]) == (
        2,
        ["Training failed · r"],
    )


def test_a_job_that_hangs_in_its_last_save_is_stalled_and_restarted(watching, bots, start):
    exporter = watching("--stall-after", 0.3)
    hang = 'if not os.path.exists("once"):\n open("once", "w"); run.set_phase("checkpoint"); input()'
    assert start(TRAIN + hang, under=[*RUN, "--restarts", "1"]).wait(90) == 0
    run = api(exporter, "run", name="r")
    assert (states(exporter), run["attempt"], run["health"]) == ({"r": "finished"}, 2, "ok")
    assert "Stopped at step 20 of 20 (checkpoint)" in messages(exporter, bots)["Training has stalled · r"]


def test_a_command_that_hangs_after_training_is_stalled(watching, start):
    exporter = watching("--stall-after", 0.3)
    job = start(TRAIN + "run.finish(); input()", under=RUN)
    wait_states(exporter, {"r": "stalled"})
    job.communicate(b"\n")
    assert (states(exporter), exporter.value("training_run_health")) == ({"r": "finished"}, 0)


MAIN = 'import sys, trainmon\ndef main():\n    trainmon.init("r").log({"loss": 1})\n    return %s\n'
EXITS = {
    "rich's hook": (TRAIN + f"import rich.traceback; rich.traceback.install()\n{OOM}", "failed", "cuda_oom"),
    "main returns 1": (MAIN % 1 + "sys.exit(main())", "failed", "none"),
    "main returns 0": (MAIN % 0 + "sys.exit(main())", "finished", None),
    "an unseen status": (MAIN % 1 + "raise SystemExit(main())", "ended", None),
    "an unseen status at the total": (TRAIN + "exit(1)", "ended", None),
    "a late import": (
        "import sys\ndef main():\n import trainmon; trainmon.init('r'); return 1\nsys.exit(main())",
        "ended",
        None,
    ),
    "an old error": (
        "import sys\nsys.last_value = ValueError()\n" + MAIN % 0 + "sys.exit(main())",
        "finished",
        None,
    ),
}


@pytest.mark.parametrize("case", EXITS)
@pytest.mark.parametrize("form", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_the_exit_is_seen_whatever_has_replaced_the_hooks(exporter, tmp_path, case, form):
    text, state, cause = EXITS[case]
    script(tmp_path, text)
    subprocess.run([sys.executable, *form], cwd=tmp_path, capture_output=True)
    run = api(exporter, "run", name="r")
    assert (run["state"], run["cause"]) == (state, cause)


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGINT, "with Ctrl-C"), (signal.SIGTERM, "with `kill`")]
)
def test_the_users_own_stop_is_said_to_be_that(watching, bots, start, number, words):
    exporter = watching()
    # The job answers either signal with an error of its own, as a dying DataLoader does.
    dies = "for each in (2, 15): signal.signal(each, lambda *_: 1 / 0)\nrun.log({}, 21); input()"
    job = start(TRAIN + dies, under=["setsid", *RUN])
    exporter.wait_value(21, "training_step")
    job.send_signal(number)
    job.wait(60)
    assert (states(exporter), exporter.value("training_stop_info", signal=number.name)) == ({"r": "ended"}, 1)
    ((title, text),) = messages(exporter, bots).items()
    assert (title, words in text, "trainmon run" in text) == ("Training was stopped · r", True, False)


def test_a_job_that_obeys_a_kill_with_status_0_has_not_finished(exporter):
    trainmon("run", "--name", "r", "sh", "-c", "echo step 1 loss 2.0; echo '[rank: 0] Received SIGTERM: 15'")
    assert states(exporter) == {"r": "ended"}


def test_a_schedulers_sigterm_is_a_preemption(watching, start):
    exporter = watching()
    job = start(TRAIN + "input()", under=RUN, env=os.environ | {"SLURM_JOB_ID": "7"})
    exporter.wait_value(20, "training_step")
    job.terminate()
    job.wait(60)
    assert api(exporter, "run", name="r")["cause"] == "preempted"


def test_a_finish_with_a_nan_is_no_plain_success_even_after_a_restart(watching, bots, tmp_path):
    exporter = watching()
    python(script(tmp_path, TRAIN + "run.log({'loss': float('nan')}, 20); run.finish()"))
    sent = messages(exporter, bots)
    assert sent.keys() == {
        "The loss is NaN or infinite · r",
        "Training finished, but with a problem: NaN or Inf · r",
    }
    assert "The loss is nan at step 20" in sent["Training finished, but with a problem: NaN or Inf · r"]
    exporter.start()
    assert (
        exporter.value("training_run_health"),
        exporter.value("training_finding_active", kind="non_finite"),
    ) == (2, 0)
    assert [(run["state"], run["health"]) for run in api(exporter, "overview")["runs"]] == [
        ("finished", "critical")
    ]


@pytest.mark.parametrize(("last", "health"), [("nan", "critical"), ("0.5", "ok")])
def test_a_printed_nan_spoils_an_exit_with_0_unless_it_passed(watching, bots, tmp_path, last, health):
    exporter = watching()
    job = f"for step, loss in enumerate([2, 'nan', 'nan'] + [{last!r}] * 60): print(f'step {{step}} loss {{loss}}')"
    assert trainmon("run", "--name", "r", sys.executable, script(tmp_path, job)).returncode == 0
    assert api(exporter, "run", name="r")["health"] == health
    sent = messages(exporter, bots)
    assert ("Training finished · r" in sent) == (health == "ok")


@pytest.mark.parametrize("under", [(), RUN], ids=["bare", "wrapped"])
@pytest.mark.parametrize(("ending", "title"), [("", "Training finished · r"), (OOM, "Training failed · r")])
def test_an_end_while_the_exporter_is_away_is_found_when_it_is_back(
    watching, bots, start, under, ending, title
):
    exporter = watching()
    job = start(TRAIN + f"input(); run.log({{'loss': 0.01}}, 21)\n{ending}", under=under)
    exporter.wait_value(20, "training_step")
    exporter.kill()
    job.communicate(b"\n")
    exporter.start()
    run = api(exporter, "run", name="r")
    assert (run["step"], run["cause"], len(states(exporter))) == (21, "cuda_oom" if ending else None, 1)
    assert [*messages(exporter, bots)] == [title]


def test_an_end_that_the_wrapper_has_sent_itself_is_not_sent_again(watching, bots, start):
    exporter = watching()
    job = start(TRAIN + f"input()\n{OOM}", under=[*RUN, "--name", "r"], env=os.environ | bots.env("wecom"))
    exporter.wait_value(20, "training_step")
    exporter.kill()
    job.communicate(b"\n")
    exporter.start()
    assert (states(exporter), [*messages(exporter, bots)]) == ({"r": "failed"}, ["Training failed · r"])
