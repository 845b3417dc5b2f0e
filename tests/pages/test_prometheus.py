"""The alert rules and docs/reference/api.md, checked against the routes and metrics that are served."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from pqd_agent.alarms.status import AlarmStatus
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.storage.monitor_writer import MonitorWriter
from support.machine import ROOT, skip_unless

RULES = ROOT / "deploy" / "prometheus" / "alerts.yml"
GUIDE = ROOT / "docs/reference/api.md"


def find_metric_names(text):
    return set(re.findall(r"\bpqd_[a-z_]+", text))


def scrape_metrics(*clients):
    """Return the value of each series, by its PromQL selector."""
    return {
        sample.name
        + "{"
        + ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
        + "}": sample.value
        for client in clients
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def test_the_guide_lists_every_route_and_metric_and_the_rules_use_no_other(site, coordinator_client):
    site.status = replace(site.status, alarms=AlarmStatus(queued_count=0, dropped_count=0, error=None))
    served = find_metric_names(site.get("/metrics").text + coordinator_client.get("/metrics").text)
    routes = {
        f"{method} {route.path.replace(':int', '')}"
        for route in (*site.routes, *coordinator_client.routes)
        for method in route.methods - {"HEAD"}
        if route.path.startswith("/v1")
    }

    assert set(re.findall(r"^\| `(\w+ /v1[^`]*)`", GUIDE.read_text(), re.MULTILINE)) == routes
    assert find_metric_names(RULES.read_text()) <= served == find_metric_names(GUIDE.read_text())


def test_prometheus_raises_an_alert_for_each_fault_and_none_for_the_rest(site, coordinator_client, tmp_path):
    skip_unless(shutil.which("promtool"), "Prometheus is not installed")
    before = scrape_metrics(site, coordinator_client)
    site.monitor.state, site.monitor.storing, coordinator_client.disk_problem = "silent", False, "full"
    site.post("/v1/silences", json={"kind": "swell", "length": "1h"})
    with MonitorWriter(site.directory) as writer:
        events = enumerate(("sag", "swell"), 10)
        writer.store_output(
            MonitorOutput([Event(n, kind, 0, ("A",), 0, 1, None, itic="outside") for n, kind in events])
        )
    after = scrape_metrics(site, coordinator_client)

    def expect_alerts(minute, *alerts):
        query = 'sum by (alertname, kind, site) (ALERTS{alertstate="firing"})'
        samples = [{"labels": f'{{alertname="{name}", {labels}}}', "value": 1} for name, labels in alerts]
        return {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}

    accused = ("PqdSiteAccused", 'site="site1"')
    faults = [
        ("PqdSourceSilent", ""),
        ("PqdNotStoring", ""),
        ("PqdRoundsPaused", ""),
        ("PqdOutsideItic", 'kind="sag"'),
    ]
    rule_test = {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{before[name]}x15 {after[name]}x15"} for name in before
        ],
        "promql_expr_test": [
            expect_alerts(15, accused),
            expect_alerts(20, accused, *faults),
            expect_alerts(30, accused, *faults[:3]),
        ],
    }
    (tmp_path / "rule_test.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [rule_test]}))

    result = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "rule_test.json"], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stdout + result.stderr
