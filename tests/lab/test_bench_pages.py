"""A small run of `pqd-lab bench pages`."""

from pqd_lab.bench.pages import measure_site


def test_concurrent_page_requests_lose_no_sample(process_group):
    timings, load = measure_site(process_group, events=2000, load_s=0, rounds=0, repeats=1)

    assert load.requests > len(timings) > 10
    assert (load.samples > 0, load.samples_lost, load.gaps) == (True, 0, 0)
