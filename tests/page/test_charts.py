"""Curves and samples in Chromium, and a page whose requests fail."""

import io
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
from PIL import Image
from playwright.sync_api import expect
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto

from support.browser import plotted
from support.events import EventFile, record
from support.exporter import wait_for
from support.pushes import Pusher, api
from trainmon.cli.up import free_port as demos_port
from trainmon.model.point import Media
from trainmon.monitor.run.media_index import TagIndex

SAMPLES = Path(__file__).parents[1] / "data/event-logs"


def test_a_trainers_default_output_gives_curves_a_csv_and_its_adapter(serve, visit, tmp_path):
    import peft
    import transformers

    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **size))
    arguments = transformers.TrainingArguments(
        str(tmp_path / "logs/sft"), max_steps=6, logging_steps=1, save_steps=3, use_cpu=True
    )
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(r=4)), arguments, train_dataset=rows
    ).train()
    page = visit(serve("--logdir", tmp_path / "logs").url, "#/run/sft")
    assert plotted(page, "plot.data[0].x") == [1, 2, 3, 4, 5, 6]
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    assert download.value.path().read_text().count("\ntrain/loss,") == 6
    assert "\ntrain/loss,6,," in download.value.path().read_text()
    page.get_by_label("Axis").select_option("time")
    expect(page.locator(".note").first).to_contain_text("train/loss has no times")
    plotted(page, "plot.data[0].x.length == 0")
    page.get_by_role("link", name="Settings").click()
    expect(page.get_by_role("row", name="peft.r 4")).to_be_visible()


@pytest.mark.parametrize("address", ["#/run/r", "#/compare?run=r"])
def test_a_typed_range_is_that_range(serve, visit, address):
    exporter = serve()
    Pusher(exporter).train(range(1, 966))
    page = visit(exporter.url, address)
    page.get_by_label("from", exact=True).click()
    page.keyboard.type("100")
    page.keyboard.press("Tab")
    plotted(page, "plot.layout.xaxis.range[0] == 100 && plot.layout.xaxis.range[1] >= 965")
    page.keyboard.type("200\n")
    plotted(page, "plot.layout.xaxis.range.join() == '100,200'")


def test_compare_keeps_its_look_and_says_what_it_leaves_out(serve, visit):
    exporter = serve("--logdir", SAMPLES / "keras", "--interval", 1)
    for index, name in enumerate("abcd"):
        began = time.time() - 1000 + 200 * index
        values = {"loss": 2} | ({} if name == "d" else {"extra": 1 + index})
        entries = [{"step": step, "time": began + 6 * step, "values": values} for step in range(11)]
        Pusher(exporter, name, started=began).push(entries)
    page = visit(exporter.url, "#/compare?run=a&run=b&run=d&run=nobody&show=tag:extra&from=2&to=8&log=1")
    expect(page.locator("main")).to_contain_text("No run has this name: nobodyNo such curve in: d")
    page.get_by_label("Compare c").check()
    look = "plot.data.length == 3 && [plot.layout.xaxis.range, plot.layout.yaxis.type, plot.data[2].y[0]]"
    assert plotted(page, look) == [[2, 8], "log", 3]
    page.locator(".legendtoggle").nth(1).click()
    colour = plotted(page, "plot.data[1].visible == 'legendonly' && plot.data[2].line.color")
    page.get_by_label("Compare a").uncheck()
    lines = plotted(page, "plot.data.length == 2 && plot.data.map(line => [line.name, line.visible])")
    assert (lines, plotted(page, "plot.data[1].line.color")) == ([["b", "legendonly"], ["c", True]], colour)
    page.get_by_label("Axis").select_option("elapsed")
    plotted(page, "plot.data.every(({ x }) => Math.abs(x[0]) < 0.1 && Math.abs(x.at(-1) - 1) < 0.1)")

    page.goto(f"{exporter.url}/monitor#/compare?run=keras&show=role:eval_loss")
    plotted(page, "plot.data[0]?.x.join() == '10,20,30,40,50'")


def log_value(events, step, **value):
    events.append(
        record(Event(step=step, wall_time=time.time(), summary=Summary(value=[Summary.Value(**value)])))
    )


def test_each_image_of_a_step_is_shown_and_a_chosen_step_stays(serve, visit, tmp_path):
    def picture(width):
        Image.new("L", (width, 2)).save(encoded := io.BytesIO(), "PNG")
        return encoded.getvalue()

    events = EventFile(tmp_path / "logs/r", time.time()).log(1, time.time(), {"loss": 1})
    for step, width in ((1, 1), (2, 2), (2, 3), (2, 4)):
        log_value(events, step, tag="i", image=Summary.Image(encoded_image_string=picture(width)))
    log_value(events, 3, tag="i", tensor=TensorProto(string_val=[b"5", b"2", picture(5), picture(6)]))
    page = visit(serve("--logdir", tmp_path / "logs").url, "#/run/r?view=samples")

    def widths():
        return page.evaluate("[...document.querySelectorAll('img')].map((each) => each.naturalWidth)")

    wait_for(lambda: widths() == [5, 6])
    slider = page.get_by_label("Images: Step")
    slider.fill("1")
    wait_for(lambda: widths() == [2, 3, 4])
    for step in range(4, 200):
        log_value(events, step, tag="i", image=Summary.Image(encoded_image_string=picture(9)))
    wait_for(lambda: int(slider.get_attribute("max")) > 20)
    expect(page.locator("section", has=slider)).to_contain_text("step 2")
    assert widths() == [2, 3, 4]


@pytest.mark.parametrize("per_step", [1, 3, 16])
def test_thinning_keeps_the_items_of_a_step_together(per_step):
    index = TagIndex("i")
    for step in range(500):
        for _ in range(per_step):
            index.add(Media("image", "i", step, 0, 0), "file")
    steps = index.steps
    assert {steps.count(step) for step in steps} == {per_step}
    assert (steps[0], steps[-1], 30 < len(steps) <= 96) == (0, 499, True)


def test_an_outlier_does_not_flatten_a_histogram_and_long_tags_differ(serve, visit, tmp_path):
    from tensorboardX import SummaryWriter

    values = numpy.append(numpy.random.default_rng(0).normal(size=1000), 1e6)
    with SummaryWriter(str(tmp_path / "logs/r")) as writer:
        for step in range(5):
            for layer in (1, 2):
                tag = f"base_model.model.model.language_model.layers.{layer}.self_attn.q_proj.lora_A.default.weight"
                writer.add_histogram(tag, values, step)
    page = visit(serve("--logdir", tmp_path / "logs").url, "#/run/r?view=samples")
    assert 3 < plotted(page, "plot.layout.yaxis.range[1]") < 12
    expect(page.locator(".note").first).to_contain_text("to 1,000,000")
    expect(page.locator("main option")).to_have_text(
        [re.compile(rf"^.{{0,24}}layers\.{each}") for each in (1, 2)]
    )


def test_a_failed_script_and_a_proxys_error_page_are_put_in_words(serve, browser):
    exporter = serve()
    Pusher(exporter).train([1])
    page = browser.new_page(locale="en-GB")
    page.route("**/plotly.js", lambda route: route.abort())
    page.goto(f"{exporter.url}/monitor#/run/r")
    expect(page.locator("#offline")).to_have_text("The script that draws charts did not load. Trying again.")
    page.unroute("**/plotly.js")
    plotted(page, "plot.data[0].x.length == 1")
    page.route(
        "**/api/**", lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad</h1>")
    )
    expect(page.locator("#offline")).to_have_text(
        re.compile(r"^The exporter does not answer\.[^<]*HTTP 502\.")
    )
    page.close()


def test_the_empty_pages_ways_work_beside_its_exporter(serve, visit, tmp_path):
    exporter = serve()
    page = visit(exporter.url)
    expect(page.locator(".ways pre")).to_have_count(5)
    running, command, loop, inspect, demo = page.locator(".ways pre").all_inner_texts()
    (tmp_path / "train.py").write_text("print('step 1 loss 0.5')")
    EventFile(tmp_path / "output/old", 1000).log(1, 1001, {"loss": 1})
    path = f"export PATH={Path(sys.executable).parent}:$PATH\n"
    for way in (["sh", "-c", path + command], [sys.executable, "-c", loop], ["sh", "-c", path + inspect]):
        subprocess.run(way, cwd=tmp_path, check=True, capture_output=True, timeout=120)
    assert (len(api(exporter, "overview")["runs"]), demo) == (
        2,
        "trainmon demo",
    ) and "trainmon watch" in running
    with socket.create_server(("127.0.0.1", demos_port(exporter.port))) as beside:
        assert beside.getsockname()[1] != exporter.port
