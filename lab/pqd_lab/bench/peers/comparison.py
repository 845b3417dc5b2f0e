"""The result of measuring the product and a peer on the same workload."""

from dataclasses import dataclass

from pqd_lab.bench.timing import Series


@dataclass(frozen=True)
class Comparison:
    """Lower values are better, in every unit. `target` is the minimum ratio of `peer` to `ours`."""

    work: str
    unit: str
    ours: Series
    peer: Series
    target: float | None = None
    floor: Series | None = None  # A lower bound for `ours`: the unavoidable work alone.
    note: str = ""
    is_accurate: bool = True  # If False, `target` is missed whatever the ratio.

    @property
    def ratio(self) -> float:
        return self.peer.median / self.ours.median

    @property
    def is_met(self) -> bool | None:
        return None if self.target is None else self.ratio >= self.target and self.is_accurate

    def to_json(self) -> dict[str, object]:
        return {
            "work": self.work,
            "unit": self.unit,
            "ours": self.ours.to_json(),
            "peer": self.peer.to_json(),
            "target": self.target,
            "floor": self.floor and self.floor.to_json(),
            "note": self.note,
            "is_accurate": self.is_accurate,
            "ratio": self.ratio,
            "met": self.is_met,
        }

    def __str__(self) -> str:
        result = "met" if self.is_met else "MISSED" if self.is_accurate else "MISSED in accuracy"
        verdict = f", target {self.target:g}: {result}" if self.target else ""
        by_role = {"ours": self.ours, "peer": self.peer, "floor": self.floor}
        lines = [f"{role:5}  {series!s:22}  {series.name}" for role, series in by_role.items() if series]
        heading = f"{self.work}, in {self.unit}: {self.ratio:.1f} times{verdict}"
        return "\n    ".join([heading, *lines, *filter(None, [self.note])])


def format_accuracy_note(ours: float, peer: float) -> str:
    return f"Accuracy on the test split: {ours:.2%}, and the peer {peer:.2%}."
