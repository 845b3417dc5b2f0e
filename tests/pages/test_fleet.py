"""The fleet's pages, API and listings."""

import json
from datetime import datetime

import pytest
from playwright.sync_api import expect

from pqd_coordinator.storage.queries import HistoryQueries
from pqd_lab.testing.database_fixtures import fill_fleet
from support.machine import parse_json_lines, run_command
from support.pages import serve_fleet


def execute_sql(coordinator_client, statement, *values):
    with HistoryQueries(coordinator_client.directory) as queries, queries.transaction():
        queries.db.execute(statement, values)


def test_overview_names_the_accused_site_and_the_reason(coordinator_client):
    text = coordinator_client.get_text("/")

    assert "Yes: site1 is accused" in text
    assert "sags healthy, round after round. Accused in 11 recent rounds, last in round 24." in text
    assert [(row["site"], row["rounds"]) for row in coordinator_client.json("/v1/accused")["accused"]] == [
        ("site1", 11)
    ]
    assert 'pqd_site_accused_rounds{site="site1"} 11.0' in coordinator_client.get("/metrics").text


def test_overview_is_neutral_under_a_defense_that_never_accuses(coordinator_client):
    execute_sql(coordinator_client, "UPDATE verdicts SET standing = 'used'")
    assert 'good">No site is accused' in coordinator_client.get("/").text

    execute_sql(coordinator_client, "UPDATE rounds SET defense = 'fedavg'")

    assert 'plain">No site is accused' in coordinator_client.get("/").text
    assert "never accuse anyone" in coordinator_client.get_text("/")


@pytest.mark.parametrize(
    ("latest", "headline"), [(0.95, "Yes: 95.0 %"), (0.902, "Holding steady"), (0.88, "Lower than at first")]
)
def test_overview_shows_the_accuracy_trend(coordinator_client, latest, headline):
    for number, accuracy in (1, 0.8), (24, latest):  # It began at 90 %.
        quality = json.dumps({"accuracy": accuracy, "recall": {}})
        execute_sql(coordinator_client, "UPDATE rounds SET quality = ? WHERE number = ?", quality, number)

    assert f"Is the model getting better? {headline}" in coordinator_client.get_text("/")


def test_rejected_round_is_explained(coordinator_client):
    execute_sql(coordinator_client, "DELETE FROM models WHERE counter = 24")
    execute_sql(
        coordinator_client,
        "UPDATE rounds SET version = NULL, quality = NULL, refusal = 'of this' WHERE number = 24",
    )

    for path in "/", "/models":
        assert "Round 24 was not published, because of this." in coordinator_client.get_text(path)
    assert "pqd_rounds_refused_in_a_row 1.0" in coordinator_client.get("/metrics").text


def test_offered_rollback_precedes_the_sites_updates(coordinator_client):
    execute_sql(
        coordinator_client, "UPDATE verdicts SET standing = 'left_out' WHERE site = 'site1' AND round < 5"
    )

    assert "first in round 5 and last in round 11" in coordinator_client.get_text("/sites/site1")
    assert "Roll back to 1.4" in coordinator_client.get_text("/sites/site1")
    versions = coordinator_client.json("/v1/versions")["versions"]
    assert [row["version"] for row in versions if row["doubted"]] == [f"1.{n}" for n in range(11, 4, -1)]


def test_site_contribution_follows_each_rollback(coordinator_client):
    execute_sql(
        coordinator_client, "UPDATE verdicts SET standing = 'left_out' WHERE site = 'site1' AND round < 5"
    )
    assert "The model holds its updates from 7 rounds" in coordinator_client.get_text("/")

    coordinator_client.post("/v1/rollback", json={"version": "1.6"})
    assert "from 2 rounds, first in round 5 and last in round 6" in coordinator_client.get_text(
        "/sites/site1"
    )
    assert "Roll back to 1.4" in coordinator_client.get_text("/sites/site1")

    coordinator_client.post("/v1/rollback", json={"version": "1.4"})
    assert "The model holds none of its updates" in coordinator_client.get_text("/")
    assert "Roll back to" not in coordinator_client.get_text("/sites/site1")


def test_pruned_model_is_not_offered_for_rollback(coordinator_client):
    execute_sql(coordinator_client, "UPDATE models SET digest = 'gone' WHERE counter = 0")

    text = coordinator_client.get_text("/sites/site1")

    assert ("no longer kept" in text, "Roll back to" in text) == (True, False)


def test_full_disk_is_shown_on_the_page_and_in_metrics(coordinator_client):
    coordinator_client.disk_problem = "database or disk is full"

    assert "Rounds are paused" in coordinator_client.get_text("/")
    assert coordinator_client.get("/healthz").status_code == 503
    assert "pqd_rounds_paused 1.0" in coordinator_client.get("/metrics").text


def test_wrong_site_clock_does_not_stretch_the_timeline(coordinator_client):
    execute_sql(coordinator_client, "UPDATE events SET at = 0 WHERE event_id = 3")

    assert "The newest 29 of 30 events" in coordinator_client.get_text("/timeline")
    assert "newest" not in coordinator_client.get_text("/timeline?since=1969-01-01&until=2999-12-30")


def test_rollback_version_inherits_the_accuracy(coordinator_client):
    assert coordinator_client.post("/v1/rollback", json={"version": "1.3"}).json()["version"] == "1.25"

    versions = {row["version"]: row for row in coordinator_client.json("/v1/versions")["versions"]}
    assert versions["1.25"]["origin"] == "rollback to 1.3"
    assert versions["1.25"]["accuracy"] == versions["1.3"]["accuracy"] != versions["1.24"]["accuracy"]
    for version in "1.0", "1.26":
        coordinator_client.post("/v1/rollback", json={"version": version})
        assert "Holding steady: 90.0 %" in coordinator_client.get_text("/")


def test_shared_events_are_filtered_and_paged(coordinator_client):
    all_events = coordinator_client.json("/v1/events")["events"]
    expected = [event for event in all_events if (event["site"], event["itic"]) == ("site2", "within")]

    assert 0 < len(expected) < len(all_events) == 30
    assert coordinator_client.json("/v1/events?site=site2&itic=within")["events"] == expected
    assert coordinator_client.json("/v1/events?limit=20&page=2")["events"] == all_events[20:]
    assert "No event matches" in coordinator_client.get_text("/timeline?kind=swell")


def test_bad_request_error_names_the_cause(coordinator_client):
    cases = [
        (coordinator_client.get("/v1/rounds/25"), 404, "The last is 24"),
        (coordinator_client.get("/sites/mg9"), 404, "No site named"),
        (coordinator_client.get("/?upto=x"), 400, "upto"),
        (coordinator_client.get("/timeline?since=soon"), 400, "12h"),
        (coordinator_client.get("/v1/events?kind=dip"), 400, "sag, swell"),
        (coordinator_client.get("/v1/events?itic=over"), 400, "outside"),
        (coordinator_client.post("/v1/sites/mg9/revoke"), 400, "No site named"),
        (coordinator_client.post("/v1/rollback", json={"version": "1.99"}), 400, "1.99"),
        (coordinator_client.post("/v1/rollback", json={"version": "9" * 30}), 400, "999"),
        (coordinator_client.post("/v1/invites", json={"site": "mg9", "hours": 0}), 400, "hours"),
    ]

    for response, status, cause in cases:
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


def test_empty_pages_give_the_next_step(home):
    hints = {
        "/": "Invite one",
        "/sites": "Invite one",
        "/models": "Rounds begin",
        "/timeline": "--share-events",
    }
    fill_fleet(home / "coordinator", 0, 0, 0)

    with serve_fleet(home / "coordinator") as coordinator_client:
        assert [path for path, text in hints.items() if text not in coordinator_client.get_text(path)] == []


def test_cli_lists_accused_sites_first_and_their_versions(home):
    fill_fleet(home / "coordinator", 45, 6, 0, accused_share=0.02)

    status = run_command("pqd-coordinator", "status")
    versions = parse_json_lines(run_command("pqd-coordinator", "versions", "--json").stdout)

    rows = status.stdout.partition("\n\n")[2].splitlines()[1:]
    assert (len(rows), rows[0].split()[0], "6: accused" in rows[0]) == (40, "site1", True)
    assert "40 of 45 sites" in status.stderr
    assert [row["version"] for row in versions if row["doubted"]] == ["1.1", "1.2"]


def test_cli_and_page_report_the_same_accusations(coordinator_client):
    execute_sql(
        coordinator_client, "UPDATE verdicts SET standing = 'left_out' WHERE site = 'site1' AND round = 24"
    )

    assert "Accused  site1;" in run_command("pqd-coordinator", "status").stdout


def test_timeline_names_the_circuit_and_shows_milliseconds_in_the_site_s_zone(coordinator_client):
    query = "UPDATE events SET time = ?, circuit_name = ? WHERE event_id = ?"
    execute_sql(coordinator_client, query, "2027-01-05T10:00:00.123", "Bus <b>7", 29)
    execute_sql(coordinator_client, query, "2027-01-05T11:00:00.456+05:30", "Feeder 2", 28)

    text = coordinator_client.get_text("/timeline")

    assert "2027-01-05 10:00:00.123 (zone unknown) Bus &lt;b&gt;7" in text
    assert "2027-01-05 11:00:00.456 UTC+05:30 Feeder 2" in text
    newest = coordinator_client.json("/v1/events")["events"][0]
    assert (newest["time"], newest["circuit_name"]) == ("2027-01-05T10:00:00.123", "Bus <b>7")


def test_period_filter_includes_an_earlier_event_that_is_still_open(coordinator_client):
    execute_sql(coordinator_client, "UPDATE events SET at = 1e9 + event_id, open = event_id = 3")

    assert [event["event_id"] for event in coordinator_client.json("/v1/events?since=1h")["events"]] == [3]


def test_too_few_sites_that_can_train_is_a_warning(coordinator_client):
    for min_sites, tone in (6, "warn"), (5, "good"):
        with HistoryQueries(coordinator_client.directory) as queries:
            queries.try_put(activity={"state": "waiting", "ready": 5, "min_sites": min_sites})

        assert f'{tone}">5 of 5 sites online' in coordinator_client.get("/").text


def test_timeline_is_filtered_by_site_and_period_in_a_browser(coordinator_client, page):
    execute_sql(
        coordinator_client, "UPDATE events SET at = ? + event_id * 60", datetime(2027, 1, 5, 10).timestamp()
    )
    expected = [
        event
        for event in coordinator_client.json("/v1/events")["events"]
        if event["site"] == "site2" and 10 <= event["event_id"] < 25
    ]
    page.goto(coordinator_client.build_url("/timeline"))

    page.locator("select[name=site]").select_option("site2")
    page.get_by_label("From,").fill("2027-01-05T10:10")
    page.get_by_label("To,").fill("2027-01-05T10:25")
    page.get_by_role("button", name="Show").click()

    assert expected
    expect(page.locator("#events tbody tr")).to_have_count(len(expected))


def test_invite_list_and_site_heading_update_and_withdrawal_revokes_nothing(coordinator_client, page):
    page.clock.install()
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(coordinator_client.build_url("/sites"))
    coordinator_client.post("/v1/invites", json={"site": "site2"})
    page.clock.run_for(5000)

    page.get_by_role("button", name="Withdraw the invite for site2").click()

    expect(page.locator("#invites tr")).to_have_count(0)
    assert coordinator_client.json("/v1/sites/site2")["state"] == "online"
    page.goto(coordinator_client.build_url("/sites/site2"))
    coordinator_client.post("/v1/sites/site2/revoke")
    page.clock.run_for(5000)
    expect(page.locator("#site-heading")).to_contain_text("A new invite lets it back in")


@pytest.mark.parametrize("width_px", [360, 1200])
def test_grids_show_the_latest_round_and_its_reason_without_scrolling(coordinator_client, page, width_px):
    page.set_viewport_size({"width": width_px, "height": 700})

    for path in "/", "/models":
        page.goto(coordinator_client.build_url(path))
        container = page.locator(".scroll:has(.grid)")
        assert container.evaluate("element => element.scrollWidth - element.clientWidth") == 0, path
