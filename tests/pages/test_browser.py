"""Layout, keyboard access, forms and HTML escaping, in Chromium."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from urllib.parse import quote

from playwright.sync_api import expect

from pqd_coordinator.storage.queries import HistoryQueries
from pqd_lab.testing.database_fixtures import fill_fleet
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from pqd_shared.protocol.invites import Invite
from support.machine import run_command
from support.pages import FLEET_PAGES, SITE_PAGES, record_site, serve_fleet, serve_site
from support.recordings import make_three_phases

MARKUP = "\"'><mark onclick=x>`&amp;"
MOBILE_VIEWPORT = {"width": 360, "height": 700}
LIST_SMALL_TARGETS = """() => [...document.querySelectorAll("a, button, select, summary, input")]
    .filter((node) => node.checkVisibility() && !node.matches(".skip, svg *"))
    .filter((node) => {
        const box = (node.type === "checkbox" ? node.closest("label") : node).getBoundingClientRect();
        return Math.min(box.width, box.height) < 43.9;
    })
    .map((node) => node.outerHTML.slice(0, 120))"""


def test_pages_fit_360_px_have_labelled_44_px_controls_and_request_only_their_origin(
    site, coordinator_client, page
):
    site.post("/v1/events/1/labels", json={"note": "x" * 500})
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.set_viewport_size(MOBILE_VIEWPORT)

    for url in (*map(site.build_url, SITE_PAGES), *map(coordinator_client.build_url, FLEET_PAGES)):
        page.goto(url)

        assert page.evaluate("document.documentElement.scrollWidth") <= MOBILE_VIEWPORT["width"], url
        unnamed = (
            "input:not([type=hidden], label *), select:not(label *), svg.plot:not([aria-label]), a:empty"
        )
        assert page.locator(unnamed).count() == 0, url
        assert page.evaluate(LIST_SMALL_TARGETS) == [], url
    assert all(url.startswith((site.origin, coordinator_client.origin)) for url in requested_urls)


def test_an_event_is_labelled_for_chosen_cycles_and_undone_by_keyboard_alone(site, page):
    def press_tab_until_focused(selector):
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        raise AssertionError(f"Tab never reaches {selector}")

    page.goto(site.build_url("/events/3"))
    default_cycles = [cycle["cycle"] for cycle in site.json("/v1/events/3")["cycles"] if cycle["in_event"]]

    press_tab_until_focused(f"[value={default_cycles[0]}]")
    for key in "ArrowUp", "ArrowLeft", "Space":
        page.keyboard.press(key)
    press_tab_until_focused("[name=note]")
    page.keyboard.type("Motor start\n")
    press_tab_until_focused("button.primary")
    page.keyboard.press("Enter")

    expect(page.locator("#labels")).to_contain_text("Motor start")
    [label] = site.json("/v1/labels")["labels"]
    assert (label["label"], label["cycles"]) == (
        "Sag",
        [f"A{int(default_cycles[0][1:]) - 1}", *default_cycles],
    )
    expect(page.get_by_role("status")).to_be_focused()
    for _ in range(3):  # From the toast, back past the silence form.
        page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Undo")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("No longer labelled")
    assert site.json("/v1/labels")["total"] == 0


def test_shift_click_selects_a_range_of_cycles(site, page):
    page.goto(site.build_url("/events/1"))

    page.get_by_role("button", name="Choose none").click()
    page.locator("[value=C4]").click()
    page.locator("[value=B2]").click(modifiers=["Shift"])
    page.get_by_role("button", name="Confirm").click()

    expect(page.get_by_role("status")).to_contain_text("Labelled")
    assert site.json("/v1/labels")["labels"][0]["cycles"] == ["B2", "C2", "B3", "C3", "B4", "C4"]


def test_no_table_of_events_hides_a_column_on_a_tablet_or_a_laptop(site, coordinator_client, page):
    site.post("/v1/events/1/labels", json={"label": "Swell_with_Oscillatory_Transient"})
    with closing(sqlite3.connect(site.directory / "monitor.db", isolation_level=None)) as database:
        database.execute("UPDATE events SET circuit_name = ?, source = ?", ("North feeder " * 6, "r" * 60))

    for url in site.build_url("/events"), coordinator_client.build_url("/timeline"):
        page.goto(url)
        for width in 768, 1200:
            page.set_viewport_size({"width": width, "height": 700})
            assert page.locator(".scroll").evaluate("box => box.scrollWidth - box.clientWidth") == 0


def test_forms_add_a_silence_download_an_invite_and_show_an_error(site, coordinator_client, page):
    page.goto(site.build_url("/events/2"))
    page.get_by_role("button", name="Silence swell alarms").click()
    page.get_by_role("button", name="End the silence").click()
    expect(page.get_by_role("status")).to_have_text("Alarms for swell are sent again.")

    page.goto(coordinator_client.build_url("/sites"))
    page.locator("[name=site]").fill("coordinator")
    page.get_by_role("button", name="Download the invite").click()
    expect(page.get_by_role("status")).to_contain_text("cannot name a site")
    page.locator("[name=site]").fill("mg9")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the invite").click()

    assert (download.value.suggested_filename, Invite.read(download.value.path()).site) == (
        "mg9.invite",
        "mg9",
    )
    expect(page.get_by_role("button", name="Withdraw the invite for mg9")).to_be_visible()


def test_open_page_refreshes_and_reports_a_lost_connection(home, page):
    directory = home / "sites" / "mg3"
    with serve_site(directory, record_site(directory)) as site:
        page.goto(site.build_url("/"))
        expect(page.locator("#live")).to_contain_text("230.0 V")
        site.monitor.monitors = {}
        expect(page.locator("#live")).to_contain_text("No samples are arriving")

    expect(page.get_by_role("alert")).to_contain_text("this page is out of date")


def test_new_capture_appears_without_reload_and_then_stops_refreshing(site, page):
    with closing(sqlite3.connect(site.directory / "monitor.db", isolation_level=None)) as database:
        database.execute("UPDATE captures SET event_id = -event_id")
        page.goto(site.build_url("/events/1"))
        expect(page.get_by_text("No waveform is stored")).to_be_visible()

        database.execute("UPDATE captures SET event_id = -event_id")

    expect(page.get_by_role("img", name="A close-up of phase A")).to_be_visible()
    assert page.locator("[data-refresh] .cycles").count() == 0


def assert_escaped(page, url, expected_count=1):
    page.goto(url)
    typed = page.locator("input").evaluate_all("inputs => inputs.map(input => input.value).join()")
    # Messages render backticks as <code>, so ignore them.
    visible_text = (page.locator("main").text_content() + typed).replace("`", "")
    assert (page.locator("mark, [onclick]").count(), visible_text.count(MARKUP.replace("`", ""))) == (
        0,
        expected_count,
    ), url


def test_site_escapes_markup_in_channel_source_and_note(home, page):
    directory = home / "sites" / "mg3"
    monitor = record_site(directory, channels=(MARKUP, "V2", "V3"))
    with serve_site(directory, replace(monitor, source=MARKUP, notices=(MARKUP,))) as site:
        site.post("/v1/events/1/labels", json={"note": MARKUP})
        (home / "report.html").write_bytes(site.get("/report").content)

        assert_escaped(page, site.build_url("/"), 6)
        assert_escaped(page, site.build_url("/events/1"), 6)
        assert_escaped(page, site.build_url("/labels"), 2)
        assert_escaped(page, (home / "report.html").as_uri(), 10)
        page.goto(site.build_url(f"/events?kind={quote(MARKUP)}"))
        assert (page.locator("mark").count(), "<mark" in page.locator("main").text_content()) == (0, True)


def test_recordings_report_escapes_markup_in_file_and_channel_names(tmp_path, page):
    record = encode_comtrade(make_three_phases(sag=(0.3, 0.5, 0.5)), names=(f"VA {MARKUP}", "VB", "VC"))
    files = save_record(tmp_path / f"{MARKUP}.cfg", *record), tmp_path / f"no {MARKUP}.cfg"

    run_command("pqd-agent", "analyze", *files, "--channels", "1,2,3", "--report", tmp_path / "report.html")

    assert_escaped(page, (tmp_path / "report.html").as_uri(), 17)


def test_coordinator_escapes_markup_in_site_messages(home, page):
    fill_fleet(home / "coordinator", 2, 6, 1, accused_share=0.5)
    with HistoryQueries(home / "coordinator") as record, record.transaction():
        report = json.dumps({"note": MARKUP})
        record.db.execute("UPDATE sites SET report = ? WHERE name = 'site1'", (report,))
        record.db.execute("UPDATE verdicts SET reason = ? WHERE site = 'site1' AND round = 6", (MARKUP,))
        record.db.execute("UPDATE events SET site = ?1, kind = ?1, phases = ?1, label = ?1", (MARKUP,))

    with serve_fleet(home / "coordinator") as coordinator_client:
        assert_escaped(page, coordinator_client.build_url("/"), 2)
        assert_escaped(page, coordinator_client.build_url("/sites"), 2)
        assert_escaped(page, coordinator_client.build_url("/sites/site1"), 2)
        assert_escaped(page, coordinator_client.build_url("/timeline"), 6)
        assert_escaped(page, coordinator_client.build_url(f"/timeline?site=x{quote(MARKUP)}"), 0)
        assert coordinator_client.post("/v1/invites", json={"site": MARKUP}).status_code == 400
