"""What was not measured is absent from the page, and what is missing is said."""

import json
import random
import re
import shutil
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from support.chat import Chat
from support.cluster import Job
from support.events import EventFile
from support.exporter import trainmon, wait_for
from support.printed_lines import Read
from support.pushes import Pusher, api
from support.watch import Watch
from trainmon.model.push_protocol import End, RunMetadata
from trainmon.model.secrets import mask
from trainmon.model.tags import TagRules
from trainmon.monitor.run.view import RunView
from trainmon.web.api.run_json import run_json, summary_json


def trainer_run(folder, history, steps=20):
    (folder / "checkpoint-20").mkdir(parents=True)
    state = {"global_step": steps, "max_steps": steps, "log_history": history}
    (folder / "checkpoint-20/trainer_state.json").write_text(json.dumps(state))
    return Watch(folder.parent).details


def test_checkpoints_give_the_learning_rate_and_no_duration(tmp_path):
    history = [{"step": step, "loss": 1 / step, "learning_rate": 1e-3 / step} for step in (10, 20)]
    run = trainer_run(tmp_path / "r", history)
    assert run["config"]["highest_logged_lr"] == 1e-4
    assert run["summary"]["duration"] is None


def test_a_logged_learning_rate_does_not_pass_for_the_setting(tmp_path):
    run = trainer_run(tmp_path / "a/r", [{"step": 20, "loss": 1.0, "learning_rate": 0.01 * 87 / 96}])
    assert run["config"] == {"highest_logged_lr": 0.0091}
    job = Job()
    job.push(about=RunMetadata(run["config"] | {"learning_rate": 0.01}))
    assert RunView(job.run).config == {"learning_rate": 0.01}


def test_a_trainer_that_logged_no_loss_is_told_of_logging_steps(tmp_path):
    run = trainer_run(tmp_path / "r", [{"step": 20, "train_runtime": 3.0, "epoch": 1.0}])
    assert "logging_steps" in str(run["loss_note"]) and "print" not in str(run["loss_note"])


def test_after_the_best_model_is_loaded_all_figures_are_of_its_evaluation(tmp_path):
    file = EventFile(tmp_path / "r", now := time.time() - 60)
    for step, loss, f1 in (10, 0.3, 0.8), (20, 0.5, 0.6):
        file.log(step, now + step, {"train/loss": 1 / step, "eval/loss": loss, "eval/f1": f1})
    file.log(20, now + 21, {"train/train_runtime": 21}).log(20, now + 22, {"eval/loss": 0.3, "eval/f1": 0.8})
    metrics = Watch(tmp_path, tags=TagRules.parse(["score=eval/f1"])).run["metrics"]
    assert (metrics["eval_loss"], metrics["score"]) == pytest.approx((0.3, 0.8))


@pytest.mark.parametrize("code", ["", "for step in range(1, 9): print(f'step {step} loss {1 / step}')"])
def test_a_printed_script_has_no_goodput(exporter, visit, code):
    command = sys.executable, "-c", f"import time\n{code}\ntime.sleep(2)"
    trainmon("run", "--name=r", *command, env={"TRAINMON_URL": exporter.url})
    page = visit(exporter.url, "#/run/r")
    expect(page.locator("main")).to_contain_text("finished")
    assert "Goodput" not in page.locator("main").inner_text()
    assert api(exporter, "run", name="r")["summary"]["goodput"] is None
    assert "training_goodput_ratio{" not in exporter.request("/metrics")[1]


def test_a_short_run_shows_its_wait_for_data_and_each_share_once(exporter, visit):
    began = time.time() - 30
    entries = [{"step": step, "time": began + step, "values": {"loss": 1}} for step in range(31)]
    Pusher(exporter, started=began).push(entries, data_wait=10, end={"outcome": "finished"})
    line = visit(exporter.url, "#/run/r").get_by_text("Goodput")
    expect(line).to_have_text(re.compile(r"^Goodput 6\d% · training 20 s · waiting for data 10 s \(3\d%\)$"))
    shown = int(re.search(r"\d+", line.inner_text())[0])
    exporter.wait_value(pytest.approx(shown / 100, abs=0.006), "training_goodput_ratio")


def test_a_past_stall_counts_for_no_time_left_and_asks_for_no_restart():
    chat = Chat(job := Job(total=200))
    job.train(100, seconds=1)
    chat.during(600)
    job.train(50, seconds=1)
    run = run_json(*job.monitor.views())
    assert run["metrics"]["eta_seconds"] == pytest.approx(50, rel=0.1)
    (stall,) = run["findings"]
    assert stall["kind"] == "stall" and "Restart" not in str(stall["advice"])


def test_a_summary_has_no_advice_for_a_spike_that_it_does_not_name():
    job = Job()
    rng = random.Random(0)
    for step in range(900):
        job.train(1, loss=rng.uniform(0.95, 1.05) * (1 + 40 / (20 + step)) * (9 if 700 <= step < 708 else 1))
    job.push(end=End("ended", stopped_by="SIGINT"))
    run = run_json(*job.monitor.views())
    (spike,) = run["findings"]
    assert spike["advice"][0] not in summary_json(*job.monitor.views())["advice"]


def test_moved_files_are_said_to_be_gone(serve, tmp_path):
    file = EventFile(tmp_path / "logs/r", now := time.time() - 9)
    for step in range(1, 9):
        file.log(step, now + step, {"loss": 1 / step})
    exporter = serve("--logdir", tmp_path / "logs")
    exporter.wait_value(8, "training_step")
    shutil.move(tmp_path / "logs/r", tmp_path)
    wait_for(lambda: "is gone" in str(api(exporter, "run", name="r")["loss_note"]))


def test_a_resumed_histogram_goes_forward_and_thinning_is_said(serve, visit, tmp_path):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(tmp_path / "logs/r")) as writer:
        for step in (1, 2, 3, 4, 3, 4, 5):
            writer.add_histogram("w", [step, 9.0], step)
        for step in range(400):
            writer.add_text("said", f"words {step}", step)
    exporter = serve("--logdir", tmp_path / "logs")
    page = visit(exporter.url, "#/run/r?view=samples")
    expect(page.locator("main")).to_contain_text("Only some of the logged steps are kept")
    assert api(exporter, "run/histogram", name="r", tag="w")["steps"] == [1, 2, 3, 4, 5]
    page.get_by_label("Text: Step").fill("0")
    page.reload()
    expect(page.locator("main pre")).to_have_text("words 0")
    assert page.get_by_label("Text: Step").bounding_box()["width"] > 300


def test_a_jobs_own_page_shows_its_crash(visit, tmp_path):
    code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n1 / 0"
    command = [sys.executable, "-m", "trainmon", "run", "--name=r", sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        try:
            address = next(filter(None, (re.search(r"(http\S+)/monitor", line) for line in job.stderr)))
            page = visit(address[1], "#/run/r")
            expect(page.locator("main")).to_contain_text("running")
        finally:
            (tmp_path / "go").touch()
        expect(page.locator("main")).to_contain_text("failed")
        page.close()
        job.communicate()


def test_a_word_after_token_is_no_secret_and_a_remark_beside_a_bar_is_no_metric():
    assert mask(text := "KeyError: \"token: 'input_ids'\"") == text
    bars = (
        f"\r {n}0%|#| {n}/9 [00:01<00:01, 3.0it/s, loss=0.{n}]saved checkpoint {n}\n" for n in range(1, 9)
    )
    read = Read("".join(bars))
    assert len(read.role("loss")) == 8 and "saved" not in str(vars(read))
