"""Real Chromium, with a record of whatever a page should not do."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

WIDE, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 800}
SCRIPT, LINK = "<script>alert(1)</script>", "<a href=/x>$y$ &lt;</a>"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


class Visit:
    """`trouble` lists console errors, dialogs, and requests for anything outside `home`."""

    def __init__(self, browser, home, viewport=WIDE):
        self.page, self.trouble = browser.new_page(viewport=viewport), []
        self.page.set_default_timeout(60_000)
        own = (home, "data:", "blob:")
        self.page.on("console", lambda message: message.type == "error" and self.trouble.append(message.text))
        self.page.on("pageerror", lambda error: self.trouble.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.trouble.append("a dialog"), dialog.dismiss()))
        self.page.on("request", lambda request: request.url.startswith(own) or self.trouble.append(request.url))

    @classmethod
    def report(cls, browser, path, viewport=WIDE):
        address = Path(path).resolve().as_uri()
        visit = cls(browser, address, viewport)
        visit.page.goto(address)
        visit.page.wait_for_selector("body[data-drawn]")
        return visit

    def figure(self, name):
        return self.page.locator(f"figure[data-name={name}]")

    def texts(self, name):
        return self.figure(name).locator("svg text").all_text_contents()

    def overflows(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
