"""`sentry`, the default defense. docs/reference/defense.md gives its method, assumptions and limits.

Generated windows serve only to detect harm. No check rewards a good score on them, because an update that
ignores the sites' data would score best.
"""

import numpy as np

from pqd_coordinator.decisions import Decision, Submissions
from pqd_coordinator.defenses.sentry import alignment
from pqd_coordinator.defenses.sentry.backdoor import check_backdoor, find_triggers
from pqd_coordinator.defenses.sentry.context import RoundContext
from pqd_coordinator.defenses.sentry.merge import merge_updates
from pqd_coordinator.defenses.sentry.reputation import update_scores
from pqd_coordinator.defenses.sentry.validation_loss import check_validation_loss


def run_sentry(submissions: Submissions) -> Decision:
    context = RoundContext(submissions)
    triggers = find_triggers(context, submissions.memory.get("triggers", []))
    anomalies = [*check_validation_loss(context), *check_backdoor(context, triggers)]
    anomalies += alignment.check_cosine_opposition(context)
    anomalies += alignment.check_derived_update(context, {anomaly.site for anomaly in anomalies})
    anomalies += alignment.check_duplicates(context)
    verdicts, suspects = update_scores(submissions.sites, anomalies, submissions.memory.get("suspects", {}))
    is_used = np.array([verdicts[site].standing == "used" for site in submissions.sites])
    memory = {"suspects": suspects, "triggers": triggers.round(4).tolist()}
    return Decision(merge_updates(context, is_used), verdicts, memory)
