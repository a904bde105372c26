import pytest
from playwright.sync_api import expect

from support.browser import chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens a page, which may log no error, open no dialog but a question and ask no other host."""
    faults, contexts = [], []

    def open_page(url, address="", **options):
        contexts.append(
            browser.new_context(**{"viewport": {"width": 1440, "height": 900}, "locale": "en-GB"} | options)
        )
        page = contexts[-1].new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append("a dialog"),
        )
        page.on(
            "request",
            lambda request: request.url.startswith((url, "data:", "blob:")) or faults.append(request.url),
        )
        page.goto(f"{url}/monitor{address}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
