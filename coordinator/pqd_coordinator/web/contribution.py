"""Which of a site's updates the current global model contains."""

from collections.abc import Sequence
from dataclasses import dataclass

from pqd_coordinator.storage.queries import HistoryQueries, Row


@dataclass(frozen=True)
class SiteContribution:
    rounds: list[int]  # The rounds in the model's lineage that used the site's update, oldest first.
    last_unaffected: Row | None  # The model that precedes the first of those rounds.


def find_site_contribution(queries: HistoryQueries, lineage: Sequence[Row], site: str) -> SiteContribution:
    used_rounds = queries.get_rounds_using_site(site)
    indexes = [index for index, model in enumerate(lineage) if model["round"] in used_rounds][::-1]
    unaffected = lineage[indexes[0] + 1 :] if indexes else []
    return SiteContribution([lineage[index]["round"] for index in indexes], next(iter(unaffected), None))
