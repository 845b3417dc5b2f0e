"""Page refreshes and form submissions preserve focus and typed text, in Chromium."""

import pytest
from playwright.sync_api import expect


@pytest.fixture
def timed_page(page):
    """A page whose timers the test can advance."""
    page.clock.install()
    return page


def test_block_with_focus_updates_and_keeps_the_focus_and_the_typed_text(site, timed_page):
    label = site.post("/v1/events/1/labels").json()
    timed_page.goto(site.build_url("/labels"))
    timed_page.get_by_text("Add a note").click()
    timed_page.locator("[name=note]").press_sequentially("motor")

    site.post("/v1/events/2/labels")
    site.post("/v1/silences", json={"kind": "flicker", "length": "1h"})
    timed_page.clock.fast_forward(5000)

    expect(timed_page.locator("#labels")).to_contain_text("Swell")
    expect(timed_page.locator("#silences")).to_contain_text("flicker are silenced")
    timed_page.keyboard.type(" start\n")
    expect(timed_page.get_by_role("status")).to_have_text("Saved the note.")
    notes = {row["id"]: row["note"] for row in site.json("/v1/labels")["labels"]}
    assert notes == {label["id"]: "motor start", label["id"] + 1: ""}


def test_silence_keeps_an_unsaved_note_and_a_double_click_undoes_one_label(site, page):
    for note in "ab":
        site.post("/v1/events/1/labels", json={"note": note})
    page.goto(site.build_url("/events/1"))
    page.get_by_label("Note (optional)").fill("unsaved")
    page.locator("[value=B2]").check()

    page.get_by_role("button", name="Silence sag alarms").click()
    expect(page.get_by_role("status")).to_contain_text("silenced")
    page.get_by_role("button", name="Undo").last.dblclick(delay=150)
    expect(page.get_by_role("status")).to_contain_text("No longer labelled")

    assert [row["note"] for row in site.json("/v1/labels")["labels"]] == ["b"]
    assert page.get_by_label("Note (optional)").input_value() == "unsaved"
    assert page.locator("[value=B2]").is_checked()


def test_report_button_uses_dates_that_are_typed_and_not_yet_shown(site, page):
    page.goto(site.build_url("/trends"))
    page.locator("[name=since]").fill("2026-05-01T10:00")
    page.locator("[name=until]").fill("2026-05-02T11:00")

    with page.expect_download() as download:
        page.get_by_role("button", name="report").click()

    assert download.value.suggested_filename == "mg3-report-2026-05-02.html"
    assert "2026-05-01 10:00" in download.value.path().read_text()
