"""No click loses a run, and the page can be used by keyboard and on a phone."""

import re
import time

import pytest
from playwright.sync_api import expect

from support.browser import plotted
from support.exporter import wait_for
from support.pushes import Pusher, api

FINISHED = {"outcome": "finished"}
PHONE = {"width": 375, "height": 700}


def finish(exporter, name, client="c", scores=(1.0,), **config):
    entries = [
        {"step": step, "time": time.time(), "values": {"loss": 1 / step, "eval_loss": score}}
        for step, score in enumerate(scores, 1)
    ]
    Pusher(exporter, name, client).push(entries, about={"config": config}, end=FINISHED)


def crash(exporter, name, error):
    Pusher(exporter, name).train([1], end={"outcome": "failed", "error": error})


def names(exporter):
    return sorted(run["name"] for run in api(exporter, "overview")["runs"])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_ticks_do_not_outlive_the_view_and_the_dialog_names_what_goes(exporter, visit):
    for name in "abcd":
        finish(exporter, name)
    page, asked = visit(exporter.url, "#/runs"), []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    page.locator("main").get_by_label("Tick a", exact=True).check()
    button(page, "Compare").click()
    page.get_by_role("link", name="Runs table").click()
    for name in "bc":
        page.locator("main").get_by_label(f"Tick {name}", exact=True).check()
    button(page, "Delete").click()
    assert sorted(asked[0].splitlines()[-2:]) == ["b", "c"] and "Delete 2 runs" in asked[0]
    page.reload()
    wait_for(lambda: names(exporter) == ["a", "d"])


def test_a_tick_stays_with_its_run_when_the_name_passes_on(exporter, visit):
    finish(exporter, "baseline", lr=1)
    page = visit(exporter.url, "#/runs")
    page.locator("main").get_by_label("Tick baseline").check()
    finish(exporter, "baseline", "later", lr=2)
    expect(page.locator("main").get_by_label("Tick baseline~1")).to_be_checked()
    button(page, "Delete").click()
    page.reload()
    wait_for(lambda: len(names(exporter)) == 1)
    assert api(exporter, "run", name=names(exporter)[0])["config"] == {"lr": 2}


def test_a_double_click_dismisses_one_card_and_that_can_be_undone(exporter, visit):
    crash(exporter, "a", "KeyError: 'a'")
    crash(exporter, "b", "OSError: [Errno 28] No space left on device")
    page = visit(exporter.url)
    cards = page.locator("#alerts article")
    button(page, "Dismiss").first.dblclick(delay=100)
    expect(cards).to_have_count(1)
    button(page, "Undo").click()
    expect(cards).to_have_count(2)
    page.reload()
    expect(cards).to_have_count(2)


def test_a_column_says_which_value_it_has_and_sorts_by_it(exporter, visit):
    finish(exporter, "overfits", scores=(0.2, 0.9))
    finish(exporter, "steady", scores=(0.6, 0.5))
    page = visit(exporter.url, "#/runs?column=metric:eval_loss&sort=metric:eval_loss")
    which, first = page.get_by_label("Which value of eval_loss"), page.locator("tbody tr").first
    expect(which.locator("option:checked")).to_have_text("last")
    expect(first).to_contain_text("steady")
    which.select_option(label="lowest")
    expect(first).to_contain_text("overfits")
    page.locator("th[aria-sort] button").first.click()
    expect(page.locator("th[aria-sort]")).to_have_attribute("aria-sort", "descending")


def test_more_in_the_table_leads_to_those_runs(exporter, visit):
    for number in range(25):
        crash(exporter, f"crashed{number}", "KeyError: 'a'")
    page = visit(exporter.url)
    page.get_by_role("link", name=re.compile("more in the table")).click()
    expect(page.locator("tbody tr")).to_have_count(25)


def test_the_setting_that_explains_the_score_is_first_and_on_a_laptops_screen(exporter, visit):
    for number in range(40):
        rate, others = (number + 1) / 7e4, {f"a_{each}": number * each % 3 for each in range(1, 17)}
        finish(exporter, f"trial{number}", scores=(abs(number - 17),), learning_rate=rate, **others)
    finish(exporter, "bare", scores=(50,))
    page = visit(exporter.url, "#/runs", viewport={"width": 1280, "height": 720})
    heading = page.locator("thead th").nth(3)
    expect(heading).to_contain_text("learning_rate")
    expect(page.locator("tr.best td").nth(2)).to_have_text(re.compile(r"^.{4,9}$"))
    expect(page.locator("main")).to_contain_text(re.compile("more settings differ.*settings of 1 run"))
    page.locator("tbody tr").last.get_by_role("checkbox").check()
    for each in (heading, button(page, "Delete")):
        expect(each).to_be_in_viewport(ratio=0.99)


def test_compares_address_keeps_its_colours_and_hidden_lines(exporter, visit):
    for number in range(10):
        finish(exporter, f"r{number}", scores=(1, 2))
    look = (
        "JSON.stringify(plot.data.map((each) => [each.name, each.line.color, each.line.dash, each.visible]))"
    )
    page = visit(exporter.url, "#/compare?" + "&".join(f"run=r{number}" for number in range(10)))
    plotted(page, "new Set(plot.data.map(({ line }) => line.color + line.dash)).size == 10")
    page.get_by_label("Compare r0").uncheck()
    plotted(page, "plot.data.length == 9")
    page.locator(".legendtoggle").nth(2).click()
    wait_for(lambda: "off=r3" in page.url)
    other = visit(exporter.url, "#" + page.url.partition("#")[2])
    wait_for(lambda: plotted(other, look) == plotted(page, look))


def test_arrow_keys_add_no_column_and_compare_keeps_the_focus_in_the_view(exporter, visit):
    finish(exporter, "a")
    page = visit(exporter.url, "#/runs")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        assert "column" not in page.url
        page.get_by_label("Add a column").press(key)
    wait_for(lambda: page.url.count("column=") == 1)
    page.get_by_label("Tick all").check()
    button(page, "Compare").press("Enter")
    expect(page.locator("h1")).to_have_text("Compare")
    assert page.evaluate("document.getElementById('view').contains(document.activeElement)")


def test_on_a_phone_trouble_and_tabs_come_first(exporter, visit):
    crash(exporter, "crashed", "KeyError: 'a'")
    Pusher(exporter, "wordy").train([1], about={"description": "many words " * 150})
    page = visit(exporter.url, viewport=PHONE)
    expect(page.locator(".troubled")).to_be_visible()
    assert page.locator(".troubled").bounding_box()["y"] < page.locator("#runs").bounding_box()["y"]
    page.goto(f"{exporter.url}/monitor#/run/wordy")
    expect(page.locator(".tabs")).to_be_in_viewport()
    assert all(
        page.locator(each).bounding_box()["height"] < 60 for each in ("#top", ".tabs")
    )  # One row each.
    page.goto(f"{exporter.url}/monitor#/compare?run=wordy&run=crashed")
    expect(page.locator(".plot").first).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize(
    ("locale", "delete", "refusal"), [("en", "Delete", "still running"), ("zh", "删除", "仍在运行")]
)
def test_a_refusal_is_in_the_pages_language(exporter, visit, locale, delete, refusal):
    page = visit(exporter.url, "#/runs", locale=locale)
    expect(page.locator(".selection")).to_contain_text(re.compile("No runs yet|还没有"))
    Pusher(exporter).train([1])
    page.locator("tbody").get_by_role("checkbox").check()
    button(page, delete).click()
    expect(page.locator(".selection")).to_contain_text(refusal)
