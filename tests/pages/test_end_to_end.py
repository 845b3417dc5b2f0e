"""End-to-end workflows in Chromium, against real agent and coordinator processes."""

import re

import numpy as np
from playwright.sync_api import expect

from pqd_agent.learning.training_data import load_corrections
from pqd_agent.storage.site_store import SiteStore
from pqd_coordinator.aggregation import validation
from pqd_coordinator.operations import export_model
from pqd_lab.testing.process_group import build_module_command
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from pqd_shared.model.classes import CLASSES
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory
from support.live import wait_until
from support.pages import Client
from support.recordings import make_three_phases


def click_element(page, role, name):
    page.get_by_role(role, name=name).first.click()


def read_global_model(process_group, version):
    export_model(process_group.home / "coordinator", process_group.directory / f"{version}.onnx", version)
    return (process_group.directory / f"{version}.onnx").read_bytes()


def test_corrected_label_is_trained_on_in_the_next_round(process_group, page):
    (relay := process_group.directory / "relay").mkdir()
    coordinator = process_group.start_coordinator()
    agent = process_group.start_agent("mg3", "--source", f"watch:{relay}", "--share-events")
    coordinator_client = Client(coordinator.read_line("listening")["url"])
    page.goto(agent.read_line("listening")["url"])
    expect(page.locator("#latest")).to_contain_text("No events yet")

    # A new record appears on the open page without a reload.
    volts = make_three_phases(sag=(0.3, 0.5, 0.45))
    volts[1200:2000, 0] += 6 * np.sin(2 * np.pi * 250 * np.arange(800) / 4000)
    save_record(relay / "trip.cfg", *encode_comtrade(volts))
    expect(page.locator("#latest")).to_contain_text("Sag #1")
    click_element(page, "link", "All events")
    page.get_by_label("Kind").select_option("sag")
    page.get_by_role("combobox", name="ITIC").select_option("outside")
    click_element(page, "button", "Show")
    expect(page).to_have_url(re.compile("itic=outside"))
    click_element(page, "link", "Sag #1")
    expect(page.get_by_role("img", name="The waveform of phase A")).to_be_visible()
    expect(page.get_by_role("button", name="Confirm as Sag", exact=True)).to_be_visible()
    cycle_count = page.locator(".cycles :checked").count()
    assert coordinator_client.json("/v1/rounds")["total"] == 0  # The site has nothing else to train on.

    page.get_by_text("Correct to another class").click()
    click_element(page, "button", "Sag with Harmonics")

    expect(page.get_by_role("status")).to_have_text(
        f"Labelled {cycle_count} cycles of event 1 as Sag with Harmonics."
    )
    first = coordinator.read_line("round", 300)
    with SiteStore(process_group.home / "sites" / "mg3") as store:
        [sample_count] = store.db.execute("SELECT samples FROM sealed_update").fetchone() or [None]
        corrections = load_corrections(store).labels
    assert (first["round"], first["used"], sample_count) == (1, ["mg3"], cycle_count)
    assert [CLASSES[label] for label in corrections] == ["Sag_with_Harmonics"] * cycle_count
    expect(page.locator("#labels .badge")).to_have_text("agrees")
    page.goto(coordinator_client.build_url("/timeline"))
    expect(page.get_by_role("row", name="mg3")).to_contain_text("Sag #1")


def test_accused_site_is_shown_and_revoked_and_the_model_is_rolled_back(process_group, page):
    rng = np.random.default_rng(0)
    for name in "mg1", "mg2", "mg3":
        write_data_directory(
            process_group.directory / name, generate_ideal_windows(make_balanced_labels(60), rng)
        )
    coordinator = process_group.start_coordinator("--min-sites", 3)
    honest_agents = [
        process_group.start_agent(name, "--data", process_group.directory / name) for name in ("mg1", "mg3")
    ]
    process_group.start(
        "mg2", *build_module_command("pqd_lab.poisoning_site"), "mg2", process_group.directory / "mg2"
    )
    coordinator_client = Client(url := coordinator.read_line("listening")["url"])
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(url)

    expect(page.get_by_text("Yes: mg2 is accused")).to_be_visible()
    page.get_by_role("row", name="mg2").get_by_role("link", name=": accused.").first.click()
    expect(page.get_by_role("heading", name="Site mg2")).to_be_visible()
    verdicts = coordinator_client.json("/v1/sites/mg2")["verdicts"]
    reason = [verdict["reason"] for verdict in verdicts if verdict["standing"] == "accused"][-1]
    assert len(reason.split()) > 5
    expect(page.locator("main > .note")).to_contain_text(reason, ignore_case=True)

    click_element(page, "button", "Revoke mg2")
    expect(page.get_by_role("status")).to_have_text("Revoked mg2.")
    wait_until(lambda: coordinator_client.json("/v1/status")["state"] != "training")
    click_element(page, "link", "Choose among all versions")
    page.get_by_role("button", name="Roll back to 1.0", exact=True).click()

    expect(page.get_by_role("row", name="rollback to 1.0")).to_contain_text("current")
    version = coordinator_client.json("/v1/status")["model"]
    assert (
        read_global_model(process_group, version)
        == read_global_model(process_group, "1.0")
        != read_global_model(process_group, "1.1")
    )
    network = load_network(DEFAULT_NETWORK)
    pretrained = validation.evaluate_model(network, network.load_pretrained_weights())
    assert coordinator_client.json("/v1/versions")["versions"][0]["accuracy"] == pretrained.accuracy
    site = Client(honest_agents[0].read_line("listening")["url"])
    wait_until(lambda: version in site.json("/v1/status")["versions"])
    click_element(page, "link", "Overview")
    expect(page.get_by_text("Not now: the accused are revoked")).to_be_visible()
