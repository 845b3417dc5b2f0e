import os
import queue
import signal
import sys
from contextlib import suppress
from functools import partial

import psutil
import pytest

from pqd_agent.federation import trainer_process
from pqd_agent.federation.trainer_process import TrainerProcess
from pqd_lab.testing.service_processes import wait_until


@pytest.fixture
def results():
    return queue.SimpleQueue()


@pytest.fixture
def run_job(results):
    trainer = TrainerProcess(results.put)

    def submit_and_wait(job):
        trainer.submit_job(object(), job)
        return results.get(timeout=60)

    yield submit_and_wait
    trainer.close()


def test_jobs_run_in_another_process_at_low_priority(run_job):
    assert run_job(os.getpid).result != os.getpid()
    assert run_job(partial(os.nice, 0)).result > os.nice(0)


def test_a_job_that_raises_dies_or_hangs_is_reported_and_the_next_one_runs(run_job, monkeypatch):
    assert "ValueError" in run_job(partial(int, "x")).error
    assert run_job(partial(signal.raise_signal, signal.SIGKILL)).error == "the training process ended"
    with monkeypatch.context() as patch:
        patch.setattr(trainer_process, "_JOB_TIMEOUT_S", 0.1)
        assert run_job(signal.pause).error == "the training process hung for 0.1 s, and was killed"

    assert run_job(partial(int, "7")).result == 7


def test_a_process_that_was_started_early_runs_the_first_job(results):
    earlier_children = set(psutil.Process().children())
    trainer = TrainerProcess(results.put)

    trainer.start_process()
    wait_until(lambda: set(psutil.Process().children()) - earlier_children, "the training process to start")
    (child,) = set(psutil.Process().children()) - earlier_children
    trainer.submit_job(object(), os.getpid)

    assert results.get(timeout=60).result == child.pid
    trainer.close()
    assert not child.is_running()


def test_the_child_exits_when_the_agent_is_killed(process_group):
    script = """
import os, time
from pqd_agent.federation.trainer_process import TrainerProcess
trainer = TrainerProcess(lambda done: print('{"type": "child", "pid": %d}' % done.result, flush=True))
trainer.submit_job(0, os.getpid)
time.sleep(60)
"""
    agent = process_group.start("agent", sys.executable, "-c", script)
    child = psutil.Process(agent.read_line("child")["pid"])

    agent.kill()

    def has_exited():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_exited, "the training process to exit")
