import os
import shutil

import pytest

PROGRAMS = {"chromium": ("chromium", "google-chrome"), "firefox": ("firefox-esr", "firefox")}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(request, downloads):
    """Chromium, or the browser that a test is parametrised with."""
    from playwright.sync_api import sync_playwright

    name = getattr(request, "param", "chromium")
    program = next(filter(None, map(shutil.which, PROGRAMS[name])), None)
    if program is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"The report is tested in {name}. Put it on the PATH.")
    # Playwright drives a stock Firefox through WebDriver BiDi, under this channel's name.
    options = {"channel": "moz-firefox"} if name == "firefox" else {}
    with sync_playwright() as playwright:
        launched = getattr(playwright, name).launch(executable_path=program, downloads_path=downloads, **options)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def open_report(browser):
    """Open a report offline. The tests fail if a page asks for another file, or has an error or a broken figure."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(60_000)
    faults = []

    def opened(path):
        page = context.new_page()
        own = (path.as_uri(), "data:", "blob:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
        return page

    yield opened
    context.close()
    assert not faults
