"""FedAvg (McMahan et al., 2017): the mean, weighted by sample count. It is the undefended baseline."""

import numpy as np

from pqd_coordinator.decisions import Submissions
from pqd_shared.arrays import Vector


def compute_fedavg(submissions: Submissions) -> Vector:
    counts = np.maximum(submissions.samples, 1)
    mean: Vector = (counts / counts.sum()).astype(submissions.updates.dtype) @ submissions.updates
    return mean


def compute_mean(submissions: Submissions) -> Vector:
    mean: Vector = submissions.updates.mean(axis=0)
    return mean
