"""The page in Chromium, against `trainmon demo`."""

import os
import re

import pytest
from playwright.sync_api import expect

from support.browser import chromium
from support.exporter import TRAINMON, Exporter, wait_for
from support.gpus import StandInGpus
from support.pushes import Pusher, api

HOSTILE = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


class Demo(Exporter):
    """With nothing on PATH it runs embedded, which is all that the page needs."""

    def start(self):
        self._command = [
            *TRAINMON,
            "demo",
            "--listen",
            f"127.0.0.1:{self.port}",
            "--stall-after",
            "3",
            "--interval",
            "0.2",
        ]
        self.env = {"PATH": ""}
        super().start()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TRAINMON_")]:
            patch.delenv(name)
        demo = Demo(tmp_path_factory.mktemp("demo"))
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


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens a page, which may log no error, open no dialog and ask no other host."""
    faults, contexts = [], []

    def open_page(exporter, address="", **options):
        contexts.append(
            browser.new_context(**{"viewport": {"width": 1440, "height": 900}, "locale": "en-GB"} | options)
        )
        page = contexts[-1].new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: faults.append("a dialog"))
        page.on(
            "request",
            lambda request: (
                request.url.startswith((exporter.url, "data:", "blob:")) or faults.append(request.url)
            ),
        )
        page.goto(f"{exporter.url}/monitor{address}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def plotted(page, expression, index=0):
    """Waits until something is true of a plot, which is `plot` in the expression."""
    read = f"() => {{ const plot = document.querySelectorAll('.plot')[{index}]; return plot?.data && ({expression}); }}"
    return wait_for(lambda: page.evaluate(read), what=expression)


def test_the_demo_from_run_to_run(demo, visit):
    page = visit(demo)
    expect(page.locator(".tiles .card")).to_have_count(8)
    expect(page.locator(".tiles")).to_contain_text("Simulated GPU")
    expect(page.locator("#alerts")).to_contain_text("Suspect: rank 1")
    plotted(page, "plot.data.length == 8")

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
    assert plotted(visit(demo, "#" + page.url.partition("#")[2]), "plot.layout.xaxis.range") == zoomed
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

    phone = visit(demo, viewport={"width": 375, "height": 700}, locale="zh-CN", color_scheme="dark")
    expect(phone.locator("#alerts")).to_contain_text("可疑对象")
    views = ("", "timeline", "resources", "samples", "settings")
    for address in [
        "#/compare?run=demo/hang&run=demo/crash",
        *(f"#/run/demo%2Fhang?view={view}" for view in views),
    ]:
        phone.goto(f"{demo.url}/monitor{address}")
        expect(phone.locator("main .card:visible").first).to_be_visible()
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
    page = visit(exporter, http_credentials={"username": "me", "password": "s3cret"})
    expect(page.locator("main")).to_contain_text(f"export TRAINMON_URL={exporter.url}")
    expect(page.locator(".tiles .bar")).to_have_class(["bar plain", "bar warning", "bar critical"])

    plain_request = exporter.request
    exporter.request = lambda path, data: plain_request(
        path, data, headers={"Authorization": "Bearer s3cret"}
    )
    link = "<a href='//elsewhere.invalid'>loss</a> 100%+?#&"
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
    page.get_by_label("Tags, with commas between").fill("best，<b>")
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Any tag").select_option("<b>")
    expect(page.locator(".runs b")).to_have_text([HOSTILE])
    page.get_by_label("Any tag").select_option("")
    page.get_by_label(f"Compare {link}").check()
    expect(page.locator(".legendtext")).to_have_text([HOSTILE, link])
    assert page.locator("img, svg a").count() == 0
