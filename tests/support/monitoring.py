"""A site's monitoring loop, run in a thread as `pqd-agent start` runs it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from pqd_agent.models import load_classifier
from pqd_agent.runner import MonitorStatus, monitor_source
from pqd_agent.signal_options import SignalOptions
from pqd_agent.sources.registry import open_source
from pqd_agent.storage.monitor_writer import MonitorWriter

classifier = cache(load_classifier)


@dataclass
class RunningMonitor:
    status: MonitorStatus = field(default_factory=MonitorStatus)
    announced: list = field(default_factory=list)
    loop: object = None

    def get_final_events(self):
        return sorted((event for event in self.announced if event.is_final), key=lambda event: event.start_s)

    def get_kinds(self):
        return [event.kind for event in self.get_final_events()]

    def wait_until(self, condition, timeout_s=20):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert not self.loop.done() or self.loop.result() or condition(), (
                "the source ended before the condition held"
            )
            assert time.monotonic() < deadline, f"timed out with {self.announced} and {self.status}"
            time.sleep(0.01)


@contextmanager
def run_monitoring(spec, directory, **options):
    source = open_source(str(spec), SignalOptions(**options))
    running, stop = RunningMonitor(), threading.Event()
    with MonitorWriter(directory) as store, ThreadPoolExecutor(1) as executor:
        running.loop = executor.submit(
            monitor_source, source, classifier, store, running.announced.append, stop, status=running.status
        )
        try:
            yield running
        finally:
            stop.set()
        running.loop.result()
