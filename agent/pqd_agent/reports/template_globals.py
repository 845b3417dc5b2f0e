"""The variables and functions that every template of the agent can use."""

from typing import Any

from pqd_agent import event_text
from pqd_agent.reports import charts
from pqd_agent.reports.compliance_summary import summarize_itic_compliance
from pqd_shared.events import CurveResult, EventKind, format_voltage
from pqd_shared.limits import MAX_NOTE_CHARACTERS
from pqd_shared.model.classes import CLASSES, COMPONENTS, HEALTHY, Component

PACKAGE = "pqd_agent"

_ABBREVIATIONS = {
    Component.SAG: "Sag",
    Component.SWELL: "Sw",
    Component.INTERRUPTION: "Int",
    Component.IMPULSE: "Tr",
    Component.OSCILLATION: "Osc",
    Component.HARMONICS: "H",
    Component.FLICKER: "Fl",
    Component.NOTCH: "N",
}

TEMPLATE_GLOBALS: dict[str, Any] = {
    "text": event_text,
    "charts": charts,
    "summarize_itic_compliance": summarize_itic_compliance,
    "format_voltage": format_voltage,
    "kinds": list(EventKind),
    "curve_results": list(CurveResult),
    "classes": CLASSES,
    "healthy_class": CLASSES[HEALTHY],
    "abbreviations": {
        name: "+".join(_ABBREVIATIONS[part] for part in parts) or "ok" for name, parts in COMPONENTS.items()
    },
    "max_note_length": MAX_NOTE_CHARACTERS,
}
