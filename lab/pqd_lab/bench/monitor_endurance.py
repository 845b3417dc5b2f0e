"""Hours of healthy supply, which must give no events."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from pqd_lab.testing.monitor_trials import REALISTIC_SUPPLY, create_monitor, iter_healthy_blocks
from pqd_shared.files import write_atomically
from pqd_shared.model.classifier import Classifier

log = logging.getLogger(__name__)

_BLOCK_S = 2


def find_false_events(classifier: Classifier, seconds: float, seed: int = 0) -> list[dict[str, object]]:
    """Return the events in `seconds` of healthy supply: at 50 Hz for an even `seed`, else at 60 Hz."""
    supply = replace(REALISTIC_SUPPLY, seed=seed, frequency_hz=(50, 60)[seed % 2])
    monitor = create_monitor(supply, classifier)
    blocks = iter_healthy_blocks(supply, seconds, _BLOCK_S)
    events = [event for block in blocks for event in monitor.feed_block(block).events]
    return [event.to_json() | {"seed": seed} for event in events + monitor.finish().events if event.is_final]


def find_false_events_in_hours(
    classifier: Classifier, hours: int, seed: int = 0, progress: Path | None = None
) -> list[dict[str, object]]:
    """Run `hours` hours, each with its own seed. Skip those recorded in the `progress` file."""
    events_by_seed = json.loads(progress.read_text()) if progress and progress.exists() else {}
    seeds = [str(seed * 1000 + hour) for hour in range(hours)]
    for hour, hour_seed in enumerate(seeds, 1):
        if hour_seed not in events_by_seed:
            events_by_seed[hour_seed] = find_false_events(classifier, 3600, int(hour_seed))
            log.info("Healthy hour %d of %d: %d events", hour, hours, len(events_by_seed[hour_seed]))
            if progress:
                write_atomically(progress, json.dumps(events_by_seed).encode())
    return [event for hour_seed in seeds for event in events_by_seed[hour_seed]]
