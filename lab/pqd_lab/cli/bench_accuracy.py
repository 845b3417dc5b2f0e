"""`pqd-lab bench classifier` and `monitor`."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pqd_shared.cli.terminal import JsonFlag, print_result

RteOption = Annotated[Path | None, typer.Option(metavar="DIR", help="The RTE recordings, as .npy.")]
ModelOption = Annotated[Path | None, typer.Option(metavar="M.onnx", help="Default: the shipped model.")]


def classifier(
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="SEED-PQD, or other windows.")] = None,
    rte: RteOption = None,
    model: ModelOption = None,
    per_class: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="Simulated windows of each class.")
    ] = 500,
    as_json: JsonFlag = False,
) -> None:
    """Measure the classifier's accuracy on windows that it never trained on.

    Example: pqd-lab bench classifier --data seed-pqd --rte rte
    """
    from pqd_agent.models import load_classifier
    from pqd_lab.bench.classifier import score_classifier

    for score in score_classifier(load_classifier(model), per_class, data, rte):
        print_result(as_json, "measurement", score.to_json(), score.format_text())


def monitor(
    trials: Annotated[int, typer.Option(min=1, help="Generated disturbances to score.")] = 1000,
    hours: Annotated[int, typer.Option(min=0, help="Hours of healthy supply; each takes about 10 s.")] = 24,
    rte: RteOption = None,
    progress: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Caches finished hours, for the same model.")
    ] = None,
    model: ModelOption = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the supplies and the disturbances.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Measure the monitor's accuracy, latency and speed.

    Example: pqd-lab bench monitor --trials 200 --hours 1
    """
    from pqd_agent.models import load_classifier
    from pqd_lab.bench import monitor as bench
    from pqd_lab.bench.monitor_endurance import find_false_events_in_hours
    from pqd_lab.testing.monitor_trials import Score, score_disturbances
    from pqd_shared.model.classes import HEALTHY

    def report(name: str, message: str, details: list[str] | None = None, **fields: object) -> None:
        lines = "".join(f"\n    {line}" for line in details or ())
        print_result(as_json, "measurement", {"name": name, **fields}, message + lines)

    def print_score(name: str, subject: str, score: Score) -> None:
        correct_count = score.trial_count - len(score.misses)
        message = f"{subject}: {correct_count:,} of {score.trial_count:,} ({score.accuracy:.1%})"
        fields = {"trials": score.trial_count, "right": score.accuracy, "misses": score.misses}
        report(name, message, score.misses, **fields)

    classifier, small_count = load_classifier(model, None), max(1, trials // 5)
    if rte:
        for rule in ("RMS", "shape"):
            healthy = bench.load_healthy_field_windows(rte, classifier, by_shape=rule == "shape")
            labels = classifier.predict_labels(healthy)
            flagged_count, windows = int((labels != HEALTHY).sum()), len(labels)
            message = f"RTE windows of steady {rule} classified as disturbed: {flagged_count} of {windows:,}"
            report(f"field_{rule.lower()}", message, flagged=flagged_count, windows=windows)
    print_score("disturbances", "Trials with correct events", score_disturbances(classifier, trials, seed))
    print_score("island", "Correct sags on an island", bench.score_island_sags(classifier, small_count, seed))
    print_score("no_model", "Correct with a stub classifier", bench.score_without_a_model(small_count, seed))
    block_score = bench.score_block_sizes(classifier, max(1, trials // 50), seed)
    print_score("block_sizes", "The same events in blocks of 1, 64 and 100,000", block_score)
    delays_s = sorted(bench.measure_announcement_delays_s(classifier, small_count, seed))
    median_s, worst_s = delays_s[len(delays_s) // 2], delays_s[-1]
    message = f"Announced after {median_s * 1000:.0f} ms at the median, {worst_s * 1000:.0f} ms at worst"
    report("delay", message, median_s=median_s, worst_s=worst_s)
    if find_spec("pqopen"):
        from pqd_lab.bench.peers.monitor import measure_rms_disagreement

        difference = measure_rms_disagreement(classifier, seed=seed)
        report(
            "rms", f"Largest RMS difference from pqopen-lib: {difference:.2%}", largest_difference=difference
        )
    speed = bench.measure_real_time_factor(classifier)
    report("speed", f"Three phases in 50 ms blocks: {speed:.0f} times real time", times_real_time=speed)
    if sys.platform == "linux":
        memory_mb = bench.measure_peak_memory_mb(model)
        report("memory", f"Peak memory: {memory_mb:.0f} MB", peak_mb=memory_mb)
    if hours:
        events = find_false_events_in_hours(classifier, hours, seed, progress)
        message = f"Events in {hours} hours of healthy supply: {len(events)}"
        report("healthy", message, list(map(str, events)), hours=hours, events=events)
