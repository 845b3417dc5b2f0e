"""The agent's JSON API, which docs/reference/api.md describes."""

import io
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from datetime import tzinfo
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from pydantic import Field
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from pqd_agent.alarms import silences
from pqd_agent.formats.comtrade.writer import export_comtrade
from pqd_agent.learning import labels
from pqd_agent.learning.model_selection import LoadedModel, ModelSelector
from pqd_agent.learning.operator_labels import OperatorLabels
from pqd_agent.learning.training_data import load_corrections
from pqd_agent.monitor.measurements.aggregation import Trend
from pqd_agent.monitor.records import Snapshot
from pqd_agent.reports.csv import iter_csv_chunks
from pqd_agent.reports.period import Period
from pqd_agent.runner import MonitorStatus
from pqd_agent.status import AgentStatus
from pqd_agent.storage.labels import count_labels
from pqd_agent.web.metrics import collect_site_metrics
from pqd_agent.web.running_site import RunningSite, parse_request_filter
from pqd_agent.web.views import Views
from pqd_shared.events import EventKind
from pqd_shared.limits import MAX_PAGE_ROWS
from pqd_shared.model.classes import CLASSES
from pqd_shared.parsing import parse_choice, parse_duration
from pqd_shared.tables import window_files
from pqd_shared.web.connections import read_body
from pqd_shared.web.metrics import render_metrics
from pqd_shared.web.requests import (
    RequestBody,
    make_download_headers,
    parse_int_parameter,
    parse_pagination,
    with_json_body,
)
from pqd_shared.web.server import build_health_route, isolate_handler

_PAGE_ROWS = 100


class _NewNote(RequestBody):
    note: str = ""


class _NewLabel(_NewNote):
    label: str | None = None
    cycles: list[str] | None = Field(None, max_length=1000)  # More than any capture has.


class _NewSilence(RequestBody):
    kind: str
    length: str
    circuit: int | None = Field(None, ge=0, le=10**12)


def build_routes(
    directory: Path, selector: ModelSelector, monitor: MonitorStatus, get_status: Callable[[], AgentStatus]
) -> list[BaseRoute]:
    site = RunningSite(directory, selector, monitor, get_status)
    api = _Api(site)
    return [
        *Views(site).build_routes(),
        build_health_route(lambda: monitor.is_healthy),
        Route("/metrics", isolate_handler(lambda _: render_metrics(collect_site_metrics(site)))),
        Route("/v1/status", lambda _: JSONResponse(site.get_status())),
        Route("/v1/classify", api.classify_windows, methods=["POST"]),
        Route("/v1/live", api.get_live_readings),
        Route("/v1/trends", api.list_trends),
        Route("/v1/events", api.list_events),
        Route("/v1/events.csv", api.export_events),
        Route("/v1/events/{id:int}", api.get_event),
        Route("/v1/events/{id:int}/comtrade.zip", api.export_event),
        Route("/v1/events/{id:int}/labels", with_json_body(_NewLabel, api.add_label), methods=["POST"]),
        Route("/v1/events/{id:int}/labels", api.undo_label, methods=["DELETE"]),
        Route("/v1/labels", api.list_labels),
        Route("/v1/labels/{id:int}", with_json_body(_NewNote, api.set_note), methods=["PATCH"]),
        Route("/v1/labels/{id:int}", api.delete_label, methods=["DELETE"]),
        Route("/v1/labels.zip", api.export_labels),
        Route("/v1/silences", api.list_silences),
        Route("/v1/silences", with_json_body(_NewSilence, api.add_silence), methods=["POST"]),
        Route("/v1/silences/{kind}", api.end_silence, methods=["DELETE"]),
    ]


@dataclass(frozen=True)
class _Api:
    site: RunningSite

    async def classify_windows(self, request: Request) -> Response:
        model = self.site.model_selector.in_use
        return await run_in_threadpool(_classify_body, model, await read_body(request))

    def get_live_readings(self, _: Request) -> Response:
        snapshots = self.site.monitor.get_snapshots().items()
        return JSONResponse({"circuits": [_serialize_snapshot(*item) for item in snapshots]})

    def list_trends(self, request: Request) -> Response:
        with self.site.open_database() as database:
            period = Period.from_filter(database, parse_request_filter(request, database))
            page = parse_pagination(request, sum(period.circuits.values()), MAX_PAGE_ROWS)
            names = database.get_circuit_names()
            trends = [
                _serialize_trend(trend, period.until.tzinfo, names.get(trend.circuit))
                for trend in database.trends.list_trends(*period.trend_span, page.size, page.offset)
            ]
            summary = {"length_s": period.duration_s, "heard_s": period.covered_s}
            kinds = [counts.to_json() for counts in period.event_counts]
        return JSONResponse({"trends": trends, "kinds": kinds, **summary, **page.to_json()})

    def list_events(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            event_filter = parse_request_filter(request, database)
            to_json = OperatorLabels.read(store).to_event_json
            page = parse_pagination(request, database.events.count_events(event_filter), _PAGE_ROWS)
            events = database.events.list_events(event_filter, page.size, page.offset)[::-1]
        return JSONResponse({"events": list(map(to_json, events)), **page.to_json()})

    def export_events(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            event_filter = parse_request_filter(request, database)
            to_json = OperatorLabels.read(store).to_event_json

        def iter_chunks() -> Generator[bytes]:
            with self.site.open_database() as database:
                yield from iter_csv_chunks(map(to_json, database.events.iter_events(event_filter)))

        # The background task also runs after a cancelled download, and closes its database connection.
        chunks, headers = iter_chunks(), make_download_headers(f"{self.site.name}-events.csv")
        return StreamingResponse(chunks, 200, headers, "text/csv", BackgroundTask(chunks.close))

    def get_event(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            event = database.events.require_event(request.path_params["id"])
            cycles = labels.list_event_cycles(event, database.captures.get_captures(event.id))
            event_labels = self._serialize_labels(*labels.list_event_labels(store, event.id))
            fields = OperatorLabels.read(store).to_event_json(event)
        fields |= {"cycles": [cycle.to_json() for cycle in cycles], "labels": event_labels}
        return JSONResponse(fields)

    def export_event(self, request: Request) -> Response:
        with self.site.open_database() as database:
            event = database.events.require_event(request.path_params["id"])
            files = export_comtrade(self.site.name, event, database.captures.get_captures(event.id))
        return _build_zip_response(f"{self.site.name}-event-{event.id}.zip", files)

    def add_label(self, request: Request, body: _NewLabel) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            event = database.events.require_event(request.path_params["id"])
            captures = database.captures.get_captures(event.id)
            label = labels.add_label(store, event, captures, body.label, body.cycles, body.note)
        message = f"Labelled {label}.".replace("_", " ")
        return JSONResponse(self._serialize_labels(label)[0] | {"message": message}, 201)

    def undo_label(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            event = database.events.require_event(request.path_params["id"])
            label = labels.get_latest_label(store, event.id)
        return self._delete_label(label.id)

    def delete_label(self, request: Request) -> Response:
        return self._delete_label(request.path_params["id"])

    def _delete_label(self, label_id: int) -> Response:
        with self.site.open_store() as store:
            label = labels.delete_label(store, label_id)
        message = f"No longer labelled: {label}." if label else f"There is no label {label_id} to undo."
        return JSONResponse({"id": label_id, "deleted": bool(label), "message": message.replace("_", " ")})

    def set_note(self, request: Request, body: _NewNote) -> Response:
        with self.site.open_store() as store:
            label = labels.set_note(store, request.path_params["id"], body.note)
        return JSONResponse(self._serialize_labels(label)[0] | {"message": "Saved the note."})

    def list_labels(self, request: Request) -> Response:
        with self.site.open_store() as store:
            page = parse_pagination(request, count_labels(store), _PAGE_ROWS)
            newest = labels.list_newest_labels(store, page.size, page.offset)
        return JSONResponse({"labels": self._serialize_labels(*newest), **page.to_json()})

    def _serialize_labels(self, *selected: labels.Label) -> list[dict[str, object]]:
        with self.site.open_database() as database:
            zone = database.get_timezone()
        return [label.to_json(self.site.classifier, zone) for label in selected]

    def export_labels(self, _: Request) -> Response:
        with self.site.open_store() as store:
            data = load_corrections(store)
        files = {
            f"{CLASSES[label]}.csv": window_files.to_csv(data.windows[data.labels == label])
            for label in np.unique(data.labels)
        }
        return _build_zip_response(f"{self.site.name}-labels.zip", files)

    def list_silences(self, _: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            zone, active = database.get_timezone(), silences.list_silences(store)
        return JSONResponse({"silences": [silence.to_json(zone) for silence in active]})

    def add_silence(self, _: Request, body: _NewSilence) -> Response:
        kind, duration = parse_choice(EventKind, body.kind, "kind"), parse_duration(body.length, "length")
        with self.site.open_database() as database, self.site.open_store() as store:
            last_event_id, zone = database.events.get_last_event_id(), database.get_timezone()
            silence = silences.add_silence(store, kind, body.circuit, duration, last_event_id)
            message = silence.describe(zone, database.get_circuit_names())
        return JSONResponse(silence.to_json(zone) | {"message": message}, 201)

    def end_silence(self, request: Request) -> Response:
        kind, circuits = parse_choice(EventKind, request.path_params["kind"], "kind"), list[int | None]()
        if circuit := request.query_params.get("circuit"):
            circuits.append(None if circuit == "null" else parse_int_parameter(request, "circuit"))
        with self.site.open_database() as database, self.site.open_store() as store:
            remaining = silences.end_silence(store, kind, *circuits)
            zone, names = database.get_timezone(), database.get_circuit_names()
        details = " ".join(silence.describe(zone, names) for silence in remaining)
        message = f"Other silences remain. {details}" if remaining else f"Alarms for {kind} are sent again."
        return JSONResponse({"message": message})


def _serialize_snapshot(circuit: int, snapshot: Snapshot) -> dict[str, object]:
    return {
        "circuit": circuit,
        "phases": list(snapshot.phases),
        "at_s": snapshot.at_s,
        "time": snapshot.time and snapshot.time.isoformat(timespec="milliseconds"),
        "volts": snapshot.volts.T.astype(float).round(3).tolist(),
        "rms_v": snapshot.rms_v,
        "rms_pu": snapshot.rms_pu,
        "frequency_hz": snapshot.frequency_hz,
        "labels": snapshot.labels,
        "confidence": snapshot.confidence,
        "open_events": [event.to_json() for event in snapshot.open_events],
    }


def _serialize_trend(trend: Trend, zone: tzinfo | None, circuit_name: str | None) -> dict[str, object]:
    start = trend.time.astimezone(zone) if trend.time and trend.time.tzinfo else trend.time
    return replace(trend, time=start).to_json() | {"circuit_name": circuit_name}


def _build_zip_response(name: str, files: dict[str, bytes]) -> Response:
    content = io.BytesIO()
    with ZipFile(content, "w", ZIP_DEFLATED) as archive:
        for member, data in files.items():
            archive.writestr(member, data)
    return Response(content.getvalue(), 200, make_download_headers(name), "application/zip")


def _classify_body(loaded: LoadedModel, body: bytes) -> Response:
    probabilities = loaded.classifier.predict_probabilities(window_files.parse_windows(body))
    predictions = zip(probabilities.argmax(axis=1).tolist(), probabilities.max(axis=1).tolist(), strict=True)
    windows = [
        {"type": "window", "row": row, "label": CLASSES[index], "confidence": round(confidence, 6)}
        for row, (index, confidence) in enumerate(predictions)
    ]
    return JSONResponse({"model": loaded.model.version, "windows": windows})
