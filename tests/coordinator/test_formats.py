"""Wire and stored field names. A release may add an optional field, and may not rename or remove one."""

import json

import pytest

from pqd_coordinator.aggregation.validation import ValidationMetrics
from pqd_coordinator.rounds.schedule import Schedule
from pqd_coordinator.rounds.sessions import SiteStatus
from pqd_shared.protocol import messages
from pqd_shared.protocol.invites import BrokerConfig, Invite
from pqd_shared.protocol.summaries import EventSummary
from pqd_shared.protocol.versions import Version
from support.federation import build_summary

SUMMARY_FIELDS = "event_id at kind circuit phases duration_s open end_unknown magnitude_pu label itic"
# For each record: the required fields, then the optional ones.
WIRE_FIELDS = {
    messages.Release: ("version network fingerprint digest trained", "signature"),
    messages.Join: ("signing_key", "kind"),
    messages.Heartbeat: (
        "counter fingerprints",
        "kind offer holds wants note shares_events events in_use goodbye sealing_key",
    ),
    messages.Disconnected: ("", "kind"),
    messages.EventReceipt: ("digest", "kind"),
    messages.HeartbeatRequest: ("heard", "kind"),
    messages.Rejection: ("answers reason", "kind"),
    messages.Assignment: ("round roster_size recipe from_scratch progress deadline_s missing", ""),
    messages.Exclusion: ("round round_count reason", ""),
    messages.Manifest: (
        "heard serial state hello_every_s release",
        "kind assignment exclusion unused_invite",
    ),
    messages.ModelChunk: ("digest index count data version", "kind"),
    messages.UpdateChunk: ("digest index count data round base samples", "kind"),
    EventSummary: (SUMMARY_FIELDS, "time circuit_name withdrawn"),
    Invite: ("site expires broker signing_key sealing_key secret", ""),
    BrokerConfig: ("host port", "tls username password ca certificate"),
}


@pytest.mark.parametrize("model", WIRE_FIELDS)
def test_wire_field_names_are_pinned(model):
    required, optional = (set(names.split()) for names in WIRE_FIELDS[model])
    fields = {field.alias or name: field for name, field in model.model_fields.items()}

    assert {name for name, field in fields.items() if field.is_required()} == required
    assert fields.keys() - required == optional


def test_summary_serializer_writes_every_wire_field():
    original = build_summary(time="2027-01-05T10:00:00.123", circuit_name="Bus 1")

    assert original.to_json().keys() == set(" ".join(WIRE_FIELDS[EventSummary]).split())
    assert EventSummary.model_validate(original.to_json()) == original


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{"heard": 7, "offer": "a", "compatible": true, "holds": [1, 3], "note": "n", '
            '"shares_events": true}',
            SiteStatus(7, "a", True, Version(1, 3), "n", True),
        ),
        ('{"stored": 5, "first": 1, "last": 12, "offers": {}}', Schedule(5, 1, 12, {}, True)),
        (
            '{"stored": 21, "first": 21, "last": 32, "offers": {"a": "b"}}',
            Schedule(21, 21, 32, {"a": "b"}, False),
        ),
        ('{"stored": 33, "first": 33, "last": 112, "offers": {}}', Schedule(33, 33, 112, {}, True)),
        ('{"accuracy": 0.9, "recall": {"Sag": 1.0}}', ValidationMetrics(0.9, {"Sag": 1.0})),
    ],
)
def test_json_of_the_first_release_is_read_and_written_under_the_same_names(text, expected):
    stored, rewritten = json.loads(text), json.loads(json.dumps(expected.to_json()))

    assert type(expected).from_json(stored) == expected == type(expected).from_json(rewritten)
    assert {name: rewritten[name] for name in stored} == stored
