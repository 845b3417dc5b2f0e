import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from support.machine import DATA, skip_unless

os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Isolates each test's state in a temporary PQD_HOME."""
    monkeypatch.setenv("PQD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def seed_pqd():
    skip_unless((DATA / "seed-pqd").is_dir(), f"SEED-PQD is not in {DATA}")
    return DATA / "seed-pqd"


@pytest.fixture(scope="session")
def field():
    skip_unless((DATA / "field").is_dir(), f"the field recordings are not in {DATA}")
    return DATA / "field"


@pytest.fixture
def process_group(tmp_path):
    """Starts real processes under the test's PQD_HOME, and stops them afterwards."""
    from pqd_lab.testing.process_group import ProcessGroup

    with ProcessGroup(tmp_path) as processes:
        yield processes


@pytest.fixture
def make_harness(home):
    """A factory of in-memory federations. Extra keyword arguments are `RoundConfig` fields."""
    from pqd_coordinator.rounds.state_machine import RoundConfig
    from pqd_lab.testing.harness import FederationHarness

    with ExitStack() as stack:

        def create_harness(sites=("mg1", "mg2", "mg3"), defense="median", gated=False, **options):
            config = RoundConfig(**{"min_sites": 1, "deadline_s": 100} | options)
            return stack.enter_context(FederationHarness(home / "coordinator", sites, config, defense, gated))

        yield create_harness
