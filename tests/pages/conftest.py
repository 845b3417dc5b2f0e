import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pqd_lab.testing.database_fixtures import fill_fleet
from support.machine import skip_unless
from support.pages import record_site, serve_fleet, serve_site

_TIMEOUT_MS = 300_000  # Trainers run at the lowest priority, so on a busy machine they wait.


@pytest.fixture
def site(home):
    """A client of site mg3, which has `THREE_EVENTS`."""
    with serve_site(home / "sites" / "mg3", record_site(home / "sites" / "mg3")) as client:
        yield client


@pytest.fixture
def coordinator_client(home):
    """Five sites and 24 rounds. site1 is used up to round 11, and accused from round 14."""
    fill_fleet(home / "coordinator", 5, 24, 30, accused_share=0.2)
    with serve_fleet(home / "coordinator") as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    skip_unless(shutil.which("chromium"), "Chromium is not installed")
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A browser page. A script error or a content security policy violation fails the test."""
    errors = []
    with browser.new_context() as context:
        context.set_default_timeout(_TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        yield page
    assert errors == []
