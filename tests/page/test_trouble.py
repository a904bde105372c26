"""Coming back later: what went wrong is still there, with its cause and its log."""

import json
import re
import sys
import time

from playwright.sync_api import expect

from support.browser import plotted
from support.exporter import trainmon, wait_for
from support.gpus import StandInGpus
from support.pushes import Pusher, api

OOM = {"outcome": "failed", "error": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"}


def cards(exporter):
    return [
        (card["title"], len(card["runs"]), card["live"]) for card in api(exporter, "overview")["troubles"]
    ]


def test_many_crashes_share_a_card_behind_a_live_nan_and_stay_until_dismissed(serve, visit):
    exporter = serve()
    nan = Pusher(exporter, "big")
    nan.train(range(1, 30), lambda step: "NaN" if step > 9 else 1)
    for trial in range(55):
        Pusher(exporter, f"sweep/{trial}").train([1], end=OOM)
    Pusher(exporter, "odd").train([1], end={"outcome": "failed", "error": "KeyError: 'label'"})
    page = visit(exporter.url)
    titles = ["NaN or Inf", "The program raised an error", "GPU memory ran out · 55 runs"]
    expect(page.locator("#alerts article h2")).to_have_text(titles)
    expect(page).to_have_title(re.compile(r"^\(57\)"))
    expect(page.locator(".troubled tr").first).to_contain_text("bigrunning · NaN or Inf")
    expect(page.locator(".runs li", has_text="big").locator(".state.critical")).to_have_text("running")

    nan.push(end={"outcome": "finished"})
    expect(page.locator(".runs li", has_text="big").locator(".state.critical")).to_have_text("finished")
    page.locator("#alerts article", has_text="55 runs").get_by_role("button", name="Dismiss").click()
    expect(page.locator("#alerts article")).to_have_count(2)
    page.goto("about:blank")
    wait_for(lambda: len(cards(exporter)) == 2)

    exporter.kill()
    exporter.start()
    assert len(cards(exporter)) == 2
    Pusher(exporter, "sweep/3", "again").train([1], end=OOM)
    assert ("GPU memory ran out", 1, False) in cards(exporter)
    page = visit(exporter.url)
    page.get_by_role("button", name="Dismiss all").click()
    expect(page.locator("#alerts")).to_contain_text("All is quiet.")
    expect(page.locator(".runs li", has_text="big")).to_contain_text("finished · NaN or Inf")


def test_a_live_trouble_cannot_be_dismissed(serve):
    exporter = serve()
    Pusher(exporter).train(range(1, 30), lambda step: "NaN" if step > 9 else 1)
    (card,) = api(exporter, "overview")["troubles"]
    assert exporter.request("/api/dismiss", json.dumps(card["runs"]).encode())[0] == 200
    assert cards(exporter) == [("NaN or Inf", 1, True)]


def test_the_console_shows_the_masked_end_and_the_traceback_after_a_restart(exporter, visit):
    job = """
import sys
for line in range(5000):
    print("line", line)
print("api_key=abcdef123456 <b>")
sys.stdout.write("".join(f"\\r{step}%" for step in range(101)) + "\\n")
{}["label"]
"""
    assert trainmon("run", "--name", "r", "--", sys.executable, "-c", job).returncode == 1
    exporter.kill()
    exporter.start()
    page = visit(exporter.url, "#/run/r?view=console")
    traceback, output = page.locator("pre.console").first, page.locator("pre.console").last
    expect(traceback).to_have_text(re.compile(r"^Traceback.*KeyError: 'label'$", re.S))
    expect(output).to_contain_text("line 4999\napi_key=*** <b>\n100%\n")
    expect(output.get_by_text("KeyError")).to_be_in_viewport()
    assert len(output.inner_text()) <= 2**14
    assert not any(b"abcdef123456" in each.read_bytes() for each in exporter.directory.glob("data/history*"))


def test_a_log_file_beside_a_run_is_its_console(serve, tmp_path):
    (tmp_path / "logs").mkdir()
    lines = "".join(f"step {step} loss {1 / step:.4f}\n" for step in range(1, 30))
    (tmp_path / "logs/train.log").write_text(lines + "password: hunter2hunter2\n")
    exporter = serve("--logdir", tmp_path / "logs")
    wait_for(lambda: api(exporter, "overview")["runs"])
    (log,) = api(exporter, "run/console", name="train")["logs"]
    assert log["text"] == lines + "password: ***"


def test_resources_show_the_memory_before_a_crash_and_only_the_runs_own_time(serve, visit, tmp_path):
    gpus = StandInGpus(tmp_path / "nvml", 2)
    exporter = serve(env=gpus.env)

    def memory(gpu, **query):
        return api(exporter, "gpus", **query).get(gpus.uuid(gpu), {}).get("memory", [0])

    gpus.set(0, used_mib=61_000)
    first = Pusher(exporter, "r", "first", gpus=[gpus.uuid(0)])
    first.train(range(1, 11))
    wait_for(lambda: max(memory(0, name="r")) > 74)
    gpus.set(0, used_mib=81_327)
    wait_for(lambda: memory(0, name="r")[-1] > 99)
    first.push(end=OOM)
    crashed = time.time()
    wait_for(lambda: api(exporter, "gpus")[gpus.uuid(0)]["times"][-1] > crashed + 2.5)
    gpus.set(0, used_mib=8000)  # This is someone else's load.
    second = Pusher(exporter, "r", "second", gpus=[gpus.uuid(1)], resumed=True)
    second.train(range(11, 21))
    wait_for(lambda: max(memory(1, name="r")) and memory(0)[-1] < 10)
    second.push(end={"outcome": "finished"})

    exporter.stop()
    exporter.env = {}
    exporter.start()
    page = visit(exporter.url, "#/run/r?view=resources")
    assert round(plotted(page, "plot.data.length == 2 && plot.data[0].y.at(-1)", index=1), 1) == 99.9
    expect(page.locator("main")).to_contain_text("GPU 0: Stand-in GPU · GPU 1: Stand-in GPU")
