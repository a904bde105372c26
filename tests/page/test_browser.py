"""The page in Chromium, against `trainmon demo`."""

import re
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from support.browser import plotted
from support.exporter import Exporter, wait_for
from support.gpus import StandInGpus
from support.pushes import Pusher, api
from support.scripts import running_first

HOSTILE = "<img src=x onerror=alert(1)>"
LONG = "通义千问-微调/" + "lr0.0001_bs32_" * 30
NOON = 1_780_315_200  # on 1 June 2026, UTC
CLOCK = """
import os, time
real = time.time
time.time = lambda: real() + 4000 * os.path.exists({flag!r})
"""
SAMPLES = Path(__file__).parents[1] / "data/event-logs"


class Demo(Exporter):
    """With nothing on PATH it runs embedded, which is all that the page needs."""

    def start(self):
        self._arguments = [
            "demo",
            "--listen",
            f"127.0.0.1:{self.port}",
            "--stall-after",
            "3",
            "--interval",
            "0.2",
        ]
        clock = CLOCK.format(flag=str(self.directory / "later"))
        self.env = {"PATH": ""} | running_first(self.directory, clock)
        super().start()


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.delenv("TRAINMON_URL")
    demo = Demo(tmp_path)
    try:
        expected = {
            "healthy": "running",
            "spike": "running",
            "overfit": "finished",
            "hang": "stalled",
            "crash": "failed",
        }
        wait_for(
            lambda: {run["name"][5:]: run["state"] for run in api(demo, "overview")["runs"]} == expected, 120
        )
        yield demo
    finally:
        demo.stop()


def test_the_demo_from_run_to_run(demo, visit):
    page = visit(demo.url)
    expect(page.locator(".tiles .card")).to_have_count(8)
    expect(page.locator(".tiles")).to_contain_text("Simulated GPU")
    expect(page.locator("#alerts")).to_contain_text("Suspect: rank 1")
    plotted(page, "plot.data[0].name == 'loss'")
    plotted(page, "plot.data.length == 8", index=4)

    page.locator("#runs").get_by_role("link", name="demo/spike").click()
    plotted(
        page,
        "plot.layout.shapes.some(mark => mark.x0 == 300) && plot.data.map(line => line.name).join() == 'loss,eval_loss'",
    )
    area = page.locator(".plot .nsewdrag").first.bounding_box()
    page.mouse.move(area["x"] + 0.1 * area["width"], area["y"] + 100)
    page.mouse.down()
    page.mouse.move(area["x"] + 0.5 * area["width"], area["y"] + 100, steps=5)
    page.mouse.up()
    expect(page).to_have_url(re.compile("from="))
    page.get_by_label("Log scale").check()
    zoomed = plotted(page, "plot.layout.yaxis.type == 'log' && plot.layout.xaxis.range")
    step = page.locator(".figures dd").first
    for _ in range(2):
        expect(step).not_to_have_text(step.inner_text())
    assert plotted(page, "plot.layout.xaxis.range") == zoomed
    page.reload()
    assert plotted(page, "plot.layout.xaxis.range") == zoomed
    page.get_by_label("Axis").select_option("time")
    page.get_by_label("Smoothing").fill("0.5")
    plotted(page, "plot.layout.xaxis.type == 'date' && plot.data.length > 2")

    page.get_by_role("link", name="Samples").click()
    plotted(page, "plot.data[0].type == 'heatmap' && plot.data[0].z.length")
    wait_for(lambda: page.evaluate("document.querySelector('img.sample').naturalWidth") == 96)
    expect(page.locator("main pre")).to_contain_text("held-out points right")

    page.goto(f"{demo.url}/monitor#/run/demo%2Foverfit")
    expect(page.locator("main")).to_contain_text(
        re.compile(r"Best eval loss.*GPU energy.*Keep the checkpoint of step", re.S)
    )
    page.get_by_label("Compare demo/crash").check()
    plotted(page, "plot.data.map(line => line.name).join() == 'demo/overfit,demo/crash'")
    expect(page.locator("table").last).to_contain_text("batch_size")
    expect(page.locator("table").last).not_to_contain_text("optimizer")

    page.get_by_label("State", exact=True).select_option("failed")
    expect(page.locator(".runs li")).to_have_count(1)
    page.locator(".runs a").focus()
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Timeline").press("Enter")
    expect(page.locator("main .event.critical")).to_contain_text(
        re.compile("CUDA out of memory.*try 256", re.S)
    )
    expect(page.get_by_role("link", name="Timeline")).to_be_focused()
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    assert download.value.path().read_text().count("\nloss,") == 299

    (demo.directory / "later").touch()
    demo.wait_value(None, "training_step", run="demo/crash")
    page = visit(demo.url)
    expect(page.locator(".troubled")).to_contain_text("demo/crashfailed · GPU memory ran out")
    card = page.locator("#alerts article", has_text="demo/crash")
    card.get_by_role("button", name="Dismiss").click()
    expect(card).to_have_count(0)
    page.goto(f"{demo.url}/monitor#/run/demo%2Fcrash?view=console")
    expect(page.locator("pre.console")).to_contain_text(re.compile("Traceback.*CUDA out of memory", re.S))

    page.close()
    phone = visit(demo.url, viewport={"width": 375, "height": 700}, locale="zh-CN", color_scheme="dark")
    expect(phone.locator("#alerts")).to_contain_text("可疑对象")
    views = ("", "timeline", "console", "resources", "samples", "settings")
    for address in [
        "#/runs",
        "#/compare?run=demo/hang&run=demo/crash",
        *(f"#/run/demo%2Fhang?view={view}" for view in views),
    ]:
        phone.goto(f"{demo.url}/monitor{address}")
        expect(phone.locator("main :is(.card, .stack > p):visible:not(.written)").first).to_be_visible()
        assert phone.evaluate(
            "[document.documentElement.scrollWidth, document.documentElement.dataset.theme]"
        ) == [375, "dark"]
    phone.get_by_role("button", name="English").click()
    phone.get_by_role("button", name="Light").click()
    expect(phone.locator("html")).to_have_attribute("data-theme", "light")


def test_the_empty_state_and_then_a_run_whose_every_word_is_markup(serve, visit, tmp_path):
    gpus = StandInGpus(tmp_path / "nvml", 3)
    for gpu, used in enumerate((40_000, 67_000, 75_000)):
        gpus.set(gpu, used_mib=used)
    exporter = serve(env=gpus.env | {"TRAINMON_TOKEN": "s3cret"})
    page = visit(exporter.url, http_credentials={"username": "me", "password": "s3cret"})
    expect(page.locator("main")).to_contain_text(f"export TRAINMON_URL={exporter.url}")
    expect(page.locator("main")).to_contain_text("TRAINMON_TOKEN=YOUR_TOKEN")
    expect(page.locator(".tiles .bar")).to_have_class(["bar plain", "bar warning", "bar critical"])

    plain_request = exporter.request
    exporter.request = lambda path, data: plain_request(
        path, data, headers={"Authorization": "Bearer s3cret"}
    )
    link = "<a href='//a.invalid'>loss</a> 100%+?#&"
    about = {"config": {HOSTILE: HOSTILE}, "tags": [HOSTILE], "description": HOSTILE}
    entry = {"step": 1, "time": 1.8e9, "values": {link: 1}, "phase": HOSTILE}
    for name in (HOSTILE, link):
        Pusher(exporter, name).push(
            [entry], about=about, end={"outcome": "failed", "error": f"ValueError: {HOSTILE}"}
        )
    page.locator("#runs a").filter(has=page.locator("b", has_text=HOSTILE)).click()
    expect(page.locator("h1")).to_have_text(HOSTILE)
    plotted(page, "plot.data[0].y[0] == 1")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator("main pre")).to_have_text(f"ValueError: {HOSTILE}")
    page.get_by_role("link", name="Settings").click()
    expect(page.locator("td")).to_have_text([HOSTILE, HOSTILE])
    page.get_by_label("Tags, one on each line").fill("best\n<b>")
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Any tag").select_option("<b>")
    expect(page.locator(".runs b")).to_have_text([HOSTILE])
    page.get_by_label("Any tag").select_option("")
    page.get_by_label(f"Compare {link}").check()
    expect(page.locator(".legendtext")).to_have_text([HOSTILE, link])
    assert page.locator("img, svg a").count() == 0


def test_awkward_curves_are_shown_for_what_they_are(serve, visit):
    exporter = serve("--logdir", SAMPLES / "keras", "--interval", 1)
    Pusher(exporter, "resumed", "first").train(range(1, 101), end={"outcome": "finished"})
    Pusher(exporter, "resumed", "second").train(
        range(61, 151), lambda step: {90: 1e9, 99: "NaN"}.get(step, 1)
    )
    values = {"loss": -1} | {f"layer{number}/norm": number for number in range(999)}
    Pusher(exporter, LONG).push([{"step": 1, "time": NOON, "values": values}])

    page = visit(exporter.url, "#/run/resumed", timezone_id="Asia/Shanghai")
    drawn = "plot.data.map(line => line.y.filter(Boolean).length)"
    assert plotted(page, drawn) == [39, 61 + 89]  # the steps that were done again lie apart
    expect(page.locator(".note")).to_have_text("loss is NaN at step 99.")
    page.get_by_label("Clip outliers").check()
    plotted(page, "plot.layout.yaxis.range[1] < 10")

    page.goto(f"{exporter.url}/monitor#/run/keras")
    expect(page.locator(".note").first).to_contain_text("validation/epoch_loss counts in another unit")
    assert plotted(page, "plot.data[1].x") == [10, 20, 30, 40, 50]

    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"{exporter.url}/monitor#/run/{quote(LONG)}?log=1&axis=time")
    expect(page.locator("h1")).to_be_in_viewport(ratio=1)
    plotted(page, "plot.layout.yaxis.type == 'linear' && plot.data[0].x[0].startsWith('2026-06-01T20:00')")
    expect(page.locator(".plot")).to_have_count(7)
    page.get_by_label("Find a metric").fill("LAYER77/")
    expect(page.locator(".charts h2")).to_have_text(["Loss", "layer77/norm"])
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_an_exporter_that_goes_away_is_missed_and_found_again(serve, browser):
    exporter = serve()
    Pusher(exporter).train([1])
    page = browser.new_page(locale="en-GB")
    page.goto(f"{exporter.url}/monitor#/run/r")
    plotted(page, "plot.data[0].x.length == 1")
    exporter.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer. What is shown is from")
    exporter.start()
    Pusher(exporter, client="again").train([2])
    plotted(page, "plot.data[0].x.length == 2")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.close()
