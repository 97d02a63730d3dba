"""A real Chromium, for the pages that embserve serves or writes."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.helpers.tools import tool

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}


@contextmanager
def chromium():
    """Yields a browser that can resolve no host name, so it reaches only files and 127.0.0.1."""
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    program = tool("chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=flags)


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > window.innerWidth")
