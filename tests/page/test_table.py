"""Ranking, naming and deleting runs."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import plotted
from support.events import EventFile
from support.exporter import wait_for
from support.pushes import Pusher, api
from trainmon.model.run_status import RunRow
from trainmon.model.score import Score
from trainmon.web.api.run_table import TableQuery, table_json

FINISHED = {"outcome": "finished"}


def trial_name(number):
    folder = "ab"[number % 2]
    return (
        f"{folder}/qwen2.5-7b-instruct_alpaca-gpt4-zh_trial{number}_cosine_warmup0.03_bf16_flash_attention_2"
    )


def start_sweep(exporter, count):
    for number in range(count):
        config = {"lr": (number + 1) / 1000, "optimizer": "adamw", "output_dir": f"out/{number}"}
        values = {"loss": 1 + number / 1e4, "eval_loss": 1 + abs(number - 17) / 100, "speed": number}
        entries = [{"step": step, "time": time.time(), "values": values} for step in (1, 2)]
        Pusher(exporter, trial_name(number)).push(entries, about={"config": config}, end=FINISHED)


def names(exporter):
    return sorted(run["name"] for run in api(exporter, "overview")["runs"])


def delete(exporter, name):
    return exporter.request(f"/api/run?name={name}", method="DELETE")


def test_a_sweep_is_ranked_filtered_compared_and_deleted(serve, visit):
    exporter = serve()
    start_sweep(exporter, 60)
    page = visit(exporter.url, "#/runs")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(60)
    expect(rows.first).to_contain_text(re.compile(r"….*trial17.*1best0\.0181\.0017"))
    heads = ["Run", "State", "Best eval_loss", "lr×", "Last loss", "Step", "Last progress"]
    expect(page.locator("thead th")).to_have_text(heads)
    page.get_by_label("Add a column").select_option("metric:speed")
    for first in ("trial0_?", "trial59"):
        page.get_by_role("button", name="speed", exact=False).first.click()
        expect(rows.first).to_contain_text(re.compile(first))

    page.get_by_label("Filter by name").fill(" TRIAL1  b/ ")
    page.reload()
    expect(rows).to_have_count(6)
    page.get_by_label("Tick all").check()
    page.get_by_role("button", name="Compare").click()
    plotted(page, "plot.data.length == 6")
    page.get_by_role("link", name="Runs table").click()
    page.get_by_label("Tick all").check()
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("main")).to_contain_text("No run matches.")
    page.get_by_label("Filter by name").fill("")
    page.get_by_label("Group by folder").check()
    expect(page.locator("tr.folder")).to_have_text(["b (24)", "a (30)"])
    page.get_by_label("Tick b/", exact=True).check()
    page.get_by_role("button", name="Compare").click()
    plotted(page, "plot.data.length == 24 && plot.querySelector('.nsewdrag').getBBox().height > 200")
    expect(page.locator(".runs summary")).to_have_text(["b (24)", "a (30)"])


def test_the_list_stays_still_and_selected_text_stays_selected(serve, visit):
    exporter = serve()
    start_sweep(exporter, 60)
    live = Pusher(exporter, "live")
    live.train([1], about={"description": "some words"})
    page = visit(exporter.url)
    row = page.locator(".runs li", has_text=re.compile("trial21"))
    row.scroll_into_view_if_needed()
    place = row.bounding_box()
    row.get_by_role("checkbox").check()
    plotted(page, "plot.data.length == 1 && location.hash.includes('compare')")
    row.get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text("trial21")
    assert row.bounding_box() == place

    page.goto(f"{exporter.url}/monitor#/run/live")
    for step, text in enumerate([page.get_by_text("some words"), page.locator(".figures dt").first], 2):
        text.select_text()
        live.train([step])
        expect(page.locator(".figures dd").first).to_have_text(str(step))
        assert page.evaluate("getSelection().toString()").strip() == text.inner_text()


def test_two_windows_edit_two_fields_and_a_draft_outlives_its_tab(serve, visit):
    exporter = serve()
    Pusher(exporter).train(range(1, 50), about={"tags": ["old"], "config": {"x" * 80: "y" * 80}})
    one = visit(exporter.url, "#/run/r?from=10&to=20")
    other = visit(exporter.url, "#/run/r?view=settings", viewport={"width": 375, "height": 700})
    expect(other.get_by_label("Tags, one on each line")).to_have_value("old")
    other.get_by_label("Tags, one on each line").fill("a,b\nc")
    one.get_by_role("link", name="Settings").click()
    one.get_by_label("Description").fill("first\nsecond")
    one.get_by_label("Display name").fill("The baseline")
    one.get_by_role("link", name="Progress").click()
    assert plotted(one, "plot.layout.xaxis.range") == [10, 20]
    one.get_by_role("link", name="Settings").click()
    for page in (one, other):
        page.get_by_role("button", name="Save").click()
        expect(page.locator("main").get_by_role("status")).to_have_text("Saved.")
    run = api(exporter, "run", name="r")
    assert (run["title"], run["tags"], run["description"]) == ("The baseline", ["a,b", "c"], "first\nsecond")
    expect(other.locator("h1")).to_have_text("The baseline")
    expect(other.locator(".runs b")).to_have_text("The baseline")
    assert other.locator(".written").inner_text() == "first\nsecond"
    value = other.locator(".pairs td").last.bounding_box()
    assert value["x"] + value["width"] <= 375
    assert (
        other.get_by_label("Compare The baseline")
        .or_(other.get_by_label("Compare r"))
        .bounding_box()["width"]
        >= 24
    )


@pytest.mark.parametrize(
    ("given", "short"),
    [
        (["x" * 60 + "_seed_1_" + "y" * 60, "x" * 60 + "_seed_2_" + "y" * 60], ["seed_1", "seed_2"]),
        (["微调" * 30 + "甲" + "实验" * 30, "微调" * 30 + "乙" + "实验" * 30], ["甲", "乙"]),
        (
            [
                f"{'model_' * 9}lr{lr}_{'data_' * 9}bs{bs}"
                for lr, bs in (("1e-4", 8), ("3e-4", 8), ("1e-4", 16))
            ],
            ["lr1e-4.*bs8", "lr3e-4.*bs8", "lr1e-4.*bs16"],
        ),
    ],
)
def test_long_names_lose_only_what_they_share(browser, given, short):
    source = (Path(__file__).parents[2] / "exporter/trainmon/web/static/names.js").read_text()
    page = browser.new_page()
    found = page.evaluate(
        f"(names) => {{ {source.replace('export ', '')}; return [...shortNames(names).values()]; }}", given
    )
    page.close()
    assert [
        bool(re.search(part, name)) and len(name) <= 44 for part, name in zip(short, found, strict=True)
    ] == [True] * len(given), found


def row(name, score=None, best=None, **settings):
    return RunRow(
        name,
        "finished",
        1,
        None,
        None,
        1.0,
        [],
        "ok",
        id=name,
        score=score,
        best_score=best,
        settings=settings,
    )


def test_only_runs_with_one_score_are_rivals_and_the_unknown_comes_last():
    f1, loss = Score("f1", "max"), Score("eval_loss", "min")
    rows = [
        row("none", lr="1e-3"),
        row("low", f1, 0.1, lr="5e-5"),
        row("high", f1, 0.9, lr=0.0002),
        row("alone", loss, 0.01),
    ]

    def order(**query):
        return [(each["name"], each["best"]) for each in table_json(rows, {}, TableQuery(**query))["rows"]]

    assert order() == [("high", True), ("low", False), ("alone", False), ("none", False)]
    assert order(reverse=True)[-1][0] == "none"
    assert [name for name, _ in order(sort="setting:lr")] == ["low", "high", "none", "alone"]


def test_a_deleted_run_stays_deleted_and_its_files_stay_whole(serve, tmp_path):
    logs, then = tmp_path / "logs", time.time() - 9000
    for name in ("gone", "kept"):
        events = EventFile(logs / name, then)
        for step in range(1, 20):
            events.log(step, then + step, {"loss": len(name) / step + (name == "gone")})
    (logs / "gone/train.log").write_text(
        "".join(f"step {step} loss {4 / step + 1:.4f}\n" for step in range(1, 20))
    )
    for path in logs.glob("*/*"):
        os.utime(path, (then + 20, then + 20))
    before = {path: path.read_bytes() for path in logs.glob("*/*")}
    exporter = serve("--logdir", logs)
    Pusher(exporter, "pushed").train([1, 2], end=FINISHED)
    Pusher(exporter, "live").train([1])
    wait_for(
        lambda: (
            names(exporter) == ["gone", "kept", "live", "pushed"]
            and api(exporter, "run/console", name="gone")["logs"]
        )
    )

    refused = exporter.request("/api/runs", json.dumps(["gone", "live"]).encode(), "DELETE")
    assert refused == (409, "Nothing was deleted: live is still running. Stop its job first.\n")
    assert [delete(exporter, name)[0] for name in ("gone", "pushed", "gone")] == [200, 200, 404]
    exporter.kill()
    (logs / "last.log").write_text("".join(f"step {step} loss {9 / step:.4f}\n" for step in range(1, 20)))
    exporter.start()
    wait_for(lambda: "last" in names(exporter))
    assert names(exporter) == ["kept", "last", "live"]
    assert {path: path.read_bytes() for path in before} == before

    EventFile(logs / "gone", time.time(), pid=2).log(1, time.time(), {"loss": 7})
    Pusher(exporter, "pushed", "new").train([1], lambda _: 8)
    wait_for(lambda: "gone" in names(exporter))
    assert [api(exporter, "run/points", name=name, tag="loss")["values"] for name in ("gone", "pushed")] == [
        [7],
        [8],
    ]


def test_the_next_run_in_a_directory_gets_the_name_of_a_deleted_one(serve, tmp_path):
    def train(pid, began):
        events = EventFile(tmp_path / "logs/r", began, pid)
        for step in range(1, 6):
            events.log(step, began + step / 10, {"loss": pid / step})
        events.log(5, began + 1, {"train/train_runtime": 1, "train/train_loss": 1})

    train(1, time.time() - 9000)
    train(2, time.time() - 8000)
    exporter = serve("--logdir", tmp_path / "logs")
    wait_for(lambda: names(exporter) == ["r", "r~1"])
    assert delete(exporter, "r")[0] == 200
    train(3, time.time())
    wait_for(lambda: len(names(exporter)) == 2)
    assert names(exporter) == ["r", "r~1"]
    assert api(exporter, "run/points", name="r", tag="loss")["values"][0] == 3
