"""The verdict on a job of which only the console log is seen."""

import os
import time

import pytest

from support.events import EventFile
from support.printed import lines, loss, write
from support.watch import Watch

CTRL_C = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\nKeyboardInterrupt\n'


def watched(tmp_path, *pieces):
    """Return the run after it has fallen silent."""
    watch = Watch(tmp_path)
    for piece in ("starting\n", *pieces):
        write(tmp_path / "train.log", piece)
        watch.poll()
    watch.wait(9000)
    return watch


def by_epoch(epochs, every):
    return "".join(
        f"epoch {epoch}/3 batch {batch}/20 loss {loss(20 * epoch + batch)}\n"
        for epoch in epochs
        for batch in range(0, 20, every)
    )


def bar(counts):
    return (
        "".join(f"\r{n}%|██| {n}/100 [00:01<00:01, 9.00it/s, loss={loss((n - 1) // 20)}]" for n in counts)
        + "\n"
    )


@pytest.mark.parametrize(
    ("text", "state"),
    [
        (lines(range(100), total="/100"), "finished"),
        (lines(range(0, 100, 10), total="/100"), "ended"),
        (lines(range(10, 100, 10), total="/100"), "ended"),
        (lines(range(0, 90, 10), total="/100"), "stalled"),
        ("".join(f"epoch {epoch}/10 loss {loss(epoch)}\n" for epoch in range(10)), "finished"),
        ("".join(f"epoch {epoch}/10 loss {loss(epoch)}\n" for epoch in range(8)), "stalled"),
        (by_epoch(range(3), 1), "finished"),
        (by_epoch(range(3), 5), "ended"),
        (by_epoch(range(2), 5), "stalled"),
        (bar(range(1, 101)), "finished"),
        (bar(range(1, 91)), "stalled"),
    ],
    ids=lambda each: each[:12],
)
def test_only_a_loop_that_owes_another_line_has_stalled(tmp_path, text, state):
    assert watched(tmp_path, text).run["state"] == state


def test_a_job_that_trains_to_its_end_with_a_nan_has_not_crashed(tmp_path):
    run = watched(tmp_path, lines(range(1, 8), total="/9") + "step 8/9 loss nan\nstep 9/9 loss nan\n").run
    assert (run["state"], run["health"]) == ("finished", "critical")


def test_ctrl_c_is_the_users_stop_and_a_resume_goes_on(tmp_path):
    watch = watched(tmp_path, lines(range(1, 9), total="/99"), CTRL_C)
    assert (watch.run["state"], watch.run["stopped_by"], watch.run["findings"]) == ("ended", "SIGINT", [])
    time.sleep(0.02)  # The file's time must move on.
    write(tmp_path / "train.log", lines(range(9, 20), total="/99"))
    watch.poll()
    assert (watch.run["state"], watch.run["attempt"]) == ("running", 2)


def fold(number, level, nan_from=99):
    losses = (level + 3 / epoch if epoch < nan_from else "nan" for epoch in range(1, 31))
    return f"Fold {number}\n" + "".join(
        f"Epoch {epoch}/30 loss {x:.6} val_loss {x:.6}\n" for epoch, x in enumerate(losses, 1)
    )


@pytest.mark.parametrize("total", ["/30", ""])
def test_each_fold_is_a_run_and_is_judged_by_itself(tmp_path, total):
    text = fold(1, 0.2, nan_from=9) + fold(2, 0.2) + fold(3, 0.9)
    runs = watched(tmp_path, text.replace("/30", total)).runs
    found = [(run["health"], run["metrics"].get("best_eval_loss")) for _, run in sorted(runs.items())]
    assert found == [("ok", 1.0), ("critical", 0.575), ("ok", 0.3)]
    assert "running" not in (runs["train~1"]["state"], runs["train~2"]["state"])


@pytest.mark.parametrize(
    ("after", "states"),
    [("train_loss: 0.5\nval_loss: 0.6\n", ["finished"]), (lines(range(1, 9)), ["finished", "ended"])],
)
def test_a_frameworks_last_word_is_only_of_its_own_training(tmp_path, after, states):
    text = lines(range(1, 9)) + "`Trainer.fit` stopped: `max_epochs=4` reached.\n" + after
    assert [run["state"] for run in watched(tmp_path, text).runs.values()] == states


def test_an_old_crash_in_a_twin_log_does_not_fail_the_live_retry(tmp_path):
    then = time.time() - 40 * 86400
    old = EventFile(tmp_path / "r", then)
    for step in range(1, 31):
        old.log(step, then + step, {"loss": 1 + 3 / step})
    printed = "".join(f"step {step} loss {1 + 3 / step:.4f}\n" for step in range(1, 31))
    (tmp_path / "slurm-13.out").write_text(printed + "Traceback (most recent call last):\nKeyError: 'x'\n")
    for path in (old.path, tmp_path / "slurm-13.out"):
        os.utime(path, (then + 31,) * 2)
    watch = Watch(tmp_path)
    assert watch.run["state"] == "failed"
    EventFile(tmp_path / "r", time.time(), pid=2).log(31, time.time(), {"loss": 1.09})
    watch.poll()
    for each in (watch, Watch(tmp_path)):
        (run,) = each.monitor.views()
        assert (run.state, run.list_item().troubles) == ("running", [])


def test_the_trainers_closing_line_gives_the_last_epoch(tmp_path):
    logged = "".join(
        f"{{'loss': {3 / step}, 'learning_rate': 0.1, 'epoch': {step * 0.9}}}\n" for step in (1, 2, 3)
    )
    (tmp_path / "train.log").write_text(logged + "{'train_runtime': 9.1, 'train_loss': 2.0, 'epoch': 3.0}\n")
    assert Watch(tmp_path).run["metrics"]["epoch"] == 3
