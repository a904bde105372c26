"""The system's Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from support.programs import need

REBINDING = "--host-resolver-rules=MAP other.example 127.0.0.1"


@contextlib.contextmanager
def chromium():
    need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking", REBINDING]
        )
        yield browser
        browser.close()
