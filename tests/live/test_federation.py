"""Whole federations: separate processes, a real broker and real signatures."""

import threading

import httpx
import msgpack
import numpy as np
import pytest

from pqd_coordinator.operations import rollback_model
from pqd_lab.data import split_dataset
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network
from pqd_shared.protocol.invites import LOCAL_INVITE, Invite
from pqd_shared.protocol.keys import SIGNATURE_BYTES
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels
from pqd_shared.tables.window_files import read_data_directory, write_data_directory
from support.brokers import connect_client
from support.live import find_free_port, start_mosquitto, wait_until
from support.machine import parse_json_lines, run_command
from support.models import measure_healthy_recall

WINDOWS = generate_windows(make_balanced_labels(10), np.random.default_rng(0))


@pytest.fixture
def data(tmp_path):
    write_data_directory(tmp_path / "data", WINDOWS)
    return tmp_path / "data"


def post_classify(url, windows):
    address, _, token = url.partition("?token=")
    response = httpx.post(
        f"{address}v1/classify", json=windows.tolist(), headers={"Authorization": f"Bearer {token}"}
    )
    return response.raise_for_status().json()


@pytest.mark.parametrize("broker", ["embedded", "mosquitto"])
def test_ten_sites_with_a_tenth_of_seed_pqd_each_reach_99_percent(process_group, seed_pqd, tmp_path, broker):
    split = split_dataset(read_data_directory(seed_pqd), 0)
    broker_options = (
        ["--broker", start_mosquitto(process_group, find_free_port())] if broker == "mosquitto" else []
    )
    coordinator = process_group.start_coordinator("--rounds", 20, "--min-sites", 10, *broker_options)
    for index in range(10):
        write_data_directory(tmp_path / f"mg{index}", split.train[index::10])
        process_group.start_agent(f"mg{index}", "--data", tmp_path / f"mg{index}")
    write_data_directory(tmp_path / "test", split.test)

    rounds = list(coordinator.iter_lines("round", 300))
    coordinator.wait_for_exit()
    (exported,) = parse_json_lines(
        run_command("pqd-agent", "export", tmp_path / "m.onnx", "--site", "mg3", "--json").stdout
    )
    labelled = run_command(
        "pqd-agent", "classify", *(tmp_path / "test").iterdir(), "--model", tmp_path / "m.onnx", "--json"
    )

    windows = parse_json_lines(labelled.stdout, "window")
    accuracy = np.mean([window["file"].endswith(f"/{window['label']}.csv") for window in windows])
    healthy = [measure_healthy_recall(Classifier.from_file(tmp_path / "m.onnx"), db) for db in (np.inf, 40)]
    print(f"accuracy {accuracy:.4f}, healthy sines {healthy}")
    assert [(line["round"], line["published"], line["accused"]) for line in rounds] == [
        (n, True, []) for n in range(1, 21)
    ]
    assert (exported["version"], len(windows)) == ("1.20", 3400)
    assert accuracy >= 0.99
    assert min(healthy) >= 0.99


def test_wildcard_subscriber_receives_no_waveform_and_no_plaintext_update(process_group, data):
    coordinator = process_group.start_coordinator("--rounds", 2, "--defense", "fedavg")
    coordinator.read_line("listening")
    with connect_client(Invite.read(process_group.home / "coordinator" / LOCAL_INVITE).broker, "#") as (
        _,
        get_messages,
    ):
        process_group.start_agent("mg3", "--data", data, "--source", "demo")
        coordinator.wait_for_exit()
        frames = [
            (message.topic, msgpack.unpackb(message.payload[SIGNATURE_BYTES + 1 :]))
            for message in get_messages()
        ]

    def assemble_content(kind, **match):
        chunks = (m for _, m in frames if m["kind"] == kind and match.items() <= m.items())
        return b"".join(data for _, data in sorted({(m["index"], m["data"]) for m in chunks}))

    before, after = (
        np.frombuffer(assemble_content("model", version=[1, counter]), "<f4") for counter in (0, 1)
    )
    sealed, all_payloads = (
        assemble_content("update", round=1),
        b"".join(message.payload for message in get_messages()),
    )
    assert len(before) == len(after) == load_network("compact").size < len(sealed) / 4
    # With one site, the model's change is that site's update, so these are the values to look for.
    with np.errstate(all="ignore"):
        for offset in range(49):
            values = np.frombuffer(sealed, "<f4", len(before), offset)
            assert np.mean(np.isclose(values, after - before, rtol=1e-2, atol=0)) < 0.01
    assert np.bincount(np.frombuffer(sealed, np.uint8)).max() < 1.3 * len(sealed) / 256
    for window in WINDOWS.windows:
        assert not any(
            window[20:23].astype(dtype).tobytes() in all_payloads for dtype in ("<f4", ">f4", "<f8", ">f8")
        )
    from_site = [m for topic, m in frames if "/up/" in topic and m["kind"] != "update"]
    assert max(len(msgpack.packb(message)) for message in from_site) < 600  # No room for a window of samples.


def test_site_without_data_or_source_joins_and_logs_setup_hints(process_group):
    agent = process_group.start_agent("mg3")
    url = agent.read_line("listening")["url"]
    assert post_classify(url, WINDOWS.windows[:1])["model"] == "shipped"

    process_group.start_coordinator("--defense", "median")

    wait_until(lambda: post_classify(url, WINDOWS.windows[:1])["model"] == "1.0")
    response = post_classify(url, np.outer([1, 0.5], np.sin(np.linspace(0, 2 * np.pi, 100, endpoint=False))))
    assert [window["label"] for window in response["windows"]] == ["Pure_Sinusoidal", "Sag"]
    assert "--source" in agent.log.read_text()
    assert "--data" in agent.log.read_text()
    assert [line["type"] for line in agent.lines] == ["listening"]


def test_model_swap_drops_no_request(process_group):
    process_group.start_coordinator("--defense", "median").read_line("listening")
    url = process_group.start_agent("mg3").read_line("listening")["url"]
    wait_until(lambda: post_classify(url, WINDOWS.windows[:1])["model"] == "1.0")
    responses, stop = [], threading.Event()

    def classify_until_stopped():
        while not stop.is_set():
            responses.append(post_classify(url, WINDOWS.windows[:3]))

    client_thread = threading.Thread(target=classify_until_stopped)
    client_thread.start()
    try:
        for _ in range(3):
            version = str(rollback_model(process_group.home / "coordinator", "1.0"))
            wait_until(lambda: responses and responses[-1]["model"] == version)  # noqa: B023
        assert client_thread.is_alive()
    finally:
        stop.set()
        client_thread.join()

    assert {len(response["windows"]) for response in responses} == {3}


def test_a_site_keeps_classifying_until_its_broker_is_up_and_then_joins(process_group):
    port = find_free_port()
    coordinator = process_group.start_coordinator(
        "--broker", f"mqtt://127.0.0.1:{port}", "--defense", "median"
    )
    coordinator.read_line("listening")
    agent = process_group.start_agent("mg3")
    url = agent.read_line("listening")["url"]
    wait_until(
        lambda: all(f"broker at mqtt://127.0.0.1:{port}" in p.log.read_text() for p in (agent, coordinator))
    )
    assert post_classify(url, WINDOWS.windows[:1])["model"] == "shipped"

    start_mosquitto(process_group, port)

    wait_until(lambda: post_classify(url, WINDOWS.windows[:1])["model"] == "1.0")


def test_port_in_use_and_locked_state_directory_give_one_line_errors(process_group):
    port = find_free_port()
    process_group.start_coordinator("--defense", "median", "--http", f"127.0.0.1:{port}").read_line(
        "listening"
    )
    process_group.start_agent("mg3").read_line("listening")

    failures = {
        "Another process is running on": run_command("pqd-coordinator", "serve", "--defense", "median"),
        "sites/mg3. Stop it": run_command("pqd-agent", "start", "--site", "mg3"),
        f"Cannot listen on 127.0.0.1:{port}": run_command(
            "pqd-agent", "start", "--site", "mg4", "--http", f"127.0.0.1:{port}"
        ),
    }

    for expected, result in failures.items():
        assert (result.returncode, expected in result.stderr, result.stderr.count("\n")) == (1, True, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ("pqd-coordinator", "status"),
        ("pqd-agent", "status", "--site", "mg3"),
        ("pqd-coordinator", "export", "m.onnx"),
    ],
)
def test_commands_without_state_name_the_directory_and_create_nothing(home, arguments):
    result = run_command(*arguments)

    assert (result.returncode, str(home) in result.stderr, home.exists()) == (2, True, False)
