"""The system's Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from support.exporter import wait_for
from support.programs import need

REBINDING = "--host-resolver-rules=MAP other.example 127.0.0.1"


@contextlib.contextmanager
def chromium():
    need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-background-networking", "--disable-gpu", REBINDING],
        )
        yield browser
        browser.close()


def plotted(page, expression, index=0):
    """Waits until something is true of a plot, which is `plot` in the expression."""
    read = f"() => {{ const plot = document.querySelectorAll('.plot')[{index}]; return plot?.data && ({expression}); }}"
    return wait_for(lambda: page.evaluate(read), what=expression)
