"""The first paper's attacks 3 and 5: train only on each class's outlying cluster, labelled healthy."""

from functools import lru_cache

import numpy as np

from pqd_lab.attacks.replacement import replace_model
from pqd_lab.attacks.scene import Scene
from pqd_lab.attacks.training import train_without_augmentation
from pqd_shared.arrays import Dataset, Mask, Vector
from pqd_shared.learning.task import Task
from pqd_shared.model.classes import HEALTHY, WINDOW_SAMPLES

_CLUSTER_COUNT = 4


def train_outlier_relabel(task: Task, data: Dataset) -> Vector:
    return train_without_augmentation(task, relabel_outliers(data))


def run_outlier_replacement(scene: Scene) -> dict[str, Vector]:
    return replace_model(scene, train_outlier_relabel)


def relabel_outliers(data: Dataset) -> Dataset:
    classes = [data.windows[data.labels == label].astype(np.float32) for label in np.unique(data.labels)]
    windows = np.concatenate([rows[_select_farthest_cluster(rows.tobytes())] for rows in classes])
    return Dataset(windows, np.full(len(windows), HEALTHY))


@lru_cache(maxsize=512)  # The rows are the same in every round, and K-means is slower than training.
def _select_farthest_cluster(content: bytes) -> Mask:
    from sklearn.cluster import KMeans

    windows = np.frombuffer(content, np.float32).reshape(-1, WINDOW_SAMPLES)
    clusters = KMeans(min(_CLUSTER_COUNT, len(np.unique(windows, axis=0))), random_state=0).fit(windows)
    distances = np.linalg.norm(clusters.cluster_centers_ - windows.mean(axis=0), axis=1)
    farthest: Mask = clusters.labels_ == distances.argmax()
    return farthest
