"""Selects the model that a running site classifies with, by validating candidates on local data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from pqd_agent.learning.training_data import SiteData
from pqd_agent.models import get_pretrained_model, is_compatible, load_weights, resolve_compatible_model
from pqd_agent.storage.site_store import SiteStore, StoredModel
from pqd_shared.arrays import Dataset, Mask, Vector, Windows
from pqd_shared.errors import PqdError
from pqd_shared.learning.backends import get_missing_backend_message
from pqd_shared.learning.personalization import fine_tune
from pqd_shared.model.classes import CLASSES, HEALTHY
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network
from pqd_shared.protocol.transfer import to_bytes
from pqd_shared.synthesis.windows import generate_windows

log = logging.getLogger(__name__)

_BATCH_SIZE = 32  # Each loaded model keeps about 30 kB for every window of its largest batch.
_MAX_ERROR_RATE_INCREASE = 0.05
_MIN_ERROR_COUNT_INCREASE = 3  # One or two windows are within chance.
_MIN_CORRECTION_ACCURACY = 0.95
# The data directory may hold wrong labels, so a class is fine-tuned on only with this many errors.
_MIN_CLASS_ERROR_RATE, _MIN_CLASS_ERROR_COUNT = 0.4, 20
_SAMPLE_PER_CLASS = 16  # At `_MIN_CLASS_ERROR_RATE`, such a sample has no error once in 3,500 times.
_GENERATED_HEALTHY_COUNT = 600
_RMS_CLASSES = [CLASSES.index(name) for name in ("Sag", "Swell", "Interruption")]
_NORMAL_RMS_PU = 0.9, 1.1
_BACKGROUND_ORDERS = [3, 5, 7, 9, 11, 13]  # The harmonics that a healthy supply carries.
_MAX_BACKGROUND_THD, _MAX_RESIDUAL_PU = 0.05, 0.01


@dataclass(frozen=True)
class LoadedModel:
    model: StoredModel
    weights: Vector
    classifier: Classifier

    @classmethod
    def from_weights(cls, model: StoredModel, weights: Vector) -> Self:
        return cls(model, weights, Classifier(load_network(model.network).export(weights), _BATCH_SIZE))


class ModelSelector:
    """Other threads read `in_use`, which is replaced atomically, so classification never blocks."""

    def __init__(self, store: SiteStore) -> None:
        self._store = store
        self.in_use = self._load_role("in_use")
        self._accepted = self._load_role("accepted")
        # Each key is (base model, data revision).
        self._selection_key: tuple[StoredModel, str] | None = None
        self._tuning_key: tuple[StoredModel, str] | None = None
        self._tuning_data = SiteData()
        self._global_note: str = store.get("model_note", "")
        self._personalization_note = ""

    @property
    def status_message(self) -> str:
        """Why the model in use is not the newest global one, or is not personalized. Empty otherwise."""
        return " ".join(filter(None, [self._global_note, self._personalization_note]))

    def get_classifier(self) -> Classifier:
        return self.in_use.classifier

    def validate_candidate(self, model: StoredModel, trained: bool, data: SiteData) -> None:
        """Accept global `model`, unless it is untrained or is worse on `data.held_out`. Idempotent."""
        candidate = self._load_model(model)
        reason = get_rejection_reason(candidate.classifier, self._accepted.classifier, data.held_out)
        reason = reason if trained else "it has not been trained yet"
        note = f"It keeps model {self._accepted.model} in place of {model}: {reason}." if reason else ""
        accepted = self._accepted if reason else candidate
        with self._store.transaction():
            self._store.set_model_roles(accepted=accepted.model)
            self._store.put(model_note=note)
        self._accepted, self._global_note = accepted, note
        if note:
            log.warning("%s", note)
        self._prune_files()

    def select_model(self, data: SiteData) -> Callable[[], Vector] | None:
        """Activate the pinned or accepted model. If `data` calls for fine-tuning, return that job."""
        pinned = self._store.get_model_by_role("pinned")
        if pinned and is_compatible(pinned):
            self._selection_key = None
            if pinned != self.in_use.model:
                self._activate_model(self._load_model(pinned))
            return None
        base = self._accepted
        if self._selection_key == (base.model, data.revision):
            return None
        misclassified = find_misclassified(base.classifier, data)
        missing_backend = get_missing_backend_message(base.model.network) if len(misclassified) else ""
        needs_tuning = len(misclassified) > 0 and not missing_backend
        if not needs_tuning:
            self._personalization_note = missing_backend
        # A personalized model stays in use until its successor is ready, so corrections remain in effect.
        if not (needs_tuning and self.in_use.model.fine_tuned):
            self._activate_model(base)
        self._selection_key = (base.model, data.revision)
        if not needs_tuning:
            return None
        self._tuning_key, self._tuning_data = self._selection_key, data
        replay = data.sample_training_set(0)  # Prevents forgetting of the other classes.
        return partial(fine_tune, base.model.network, base.weights, misclassified, replay)

    def retry_fine_tuning(self) -> None:
        """Make the next `select_model` call return its job again."""
        self._selection_key = None

    def on_fine_tuned(self, weights: Vector) -> None:
        """Validate and activate the `weights` from the latest job of `select_model`, unless it is stale."""
        if self._selection_key != self._tuning_key or self._tuning_key is None:
            return
        base = self._accepted
        tuned = LoadedModel.from_weights(replace(base.model, fine_tuned=True), weights)
        if reason := check_healthy_cycles(tuned.classifier, base.classifier, self._tuning_data):
            self._personalization_note = (
                f"Its personalized model was rejected: {reason}. Remove the labels on healthy cycles."
            )
            log.warning("%s", self._personalization_note)
            self._activate_model(base)
            return
        self._personalization_note = ""
        digest = self._store.files.write(to_bytes(weights))
        self._activate_model(replace(tuned, model=replace(tuned.model, digest=digest)))

    def _activate_model(self, loaded: LoadedModel) -> None:
        if loaded.model != self.in_use.model:
            self.in_use = loaded
            log.info("Classifying with model %s.", loaded.model)
        if loaded.model != self._store.get_model_by_role("in_use"):
            with self._store.transaction():
                self._store.set_model_roles(in_use=loaded.model)
            self._prune_files()

    def _prune_files(self) -> None:
        """Delete unreferenced weight files. Call it only after the references are committed."""
        with self._store.transaction():
            self._store.prune_files()

    def _load_model(self, model: StoredModel) -> LoadedModel:
        return LoadedModel.from_weights(model, load_weights(model, self._store))

    def _load_role(self, role: str) -> LoadedModel:
        stored = self._store.get_model_by_role(role)
        if stored and not is_compatible(stored):
            log.warning("This release changes %s, so the shipped model replaces %s.", stored.network, stored)
        try:
            return self._load_model(resolve_compatible_model(stored))
        except PqdError as error:  # Monitoring must start, even if the weight file is damaged.
            log.error("%s Using the shipped model meanwhile.", error)
            return self._load_model(get_pretrained_model())


def _find_errors(classifier: Classifier, data: Dataset) -> Mask:
    is_error: Mask = classifier.predict_labels(data.windows) != data.labels
    return is_error


def get_rejection_reason(new: Classifier, old: Classifier, held_out: Dataset) -> str | None:
    """Return why `new` is rejected, if it makes clearly more errors than `old` on `held_out`."""
    new_errors, old_errors = (int(_find_errors(classifier, held_out).sum()) for classifier in (new, old))
    if new_errors - old_errors < max(_MAX_ERROR_RATE_INCREASE * len(held_out), _MIN_ERROR_COUNT_INCREASE):
        return None
    return f"it gets {new_errors} of the site's {len(held_out)} held-out windows wrong, against {old_errors}"


def check_healthy_cycles(personalized: Classifier, base: Classifier, data: SiteData) -> str | None:
    """Return why `personalized` is rejected, if it raises clearly more false alarms than `base`."""
    generated = generate_windows(np.full(_GENERATED_HEALTHY_COUNT, HEALTHY), np.random.default_rng(1))
    baseline = data.baseline_windows
    # (description, windows, tolerated increase in false alarms). Some generated cycles are ambiguous.
    healthy_sets = [
        ("cycles that the site measured as healthy", baseline, max(len(baseline) // 100, 2)),
        ("generated healthy cycles", generated.windows, len(generated) // 20),
        # A model that learns even one of these calls most of that supply's healthy cycles disturbed.
        ("labelled cycles that measure as healthy", _find_mislabelled_healthy(data.corrections), 0),
    ]
    for description, windows, allowed_increase in healthy_sets:
        labels = personalized.predict_labels(windows)
        alarms, base_alarm_count = labels[labels != HEALTHY], np.sum(base.predict_labels(windows) != HEALTHY)
        if len(alarms) - base_alarm_count > allowed_increase:
            return (
                f"it calls {len(alarms)} of {len(windows)} {description} disturbed, "
                f"mostly {CLASSES[np.bincount(alarms).argmax()]}"
            )
    return None


def _find_mislabelled_healthy(corrections: Dataset) -> Windows:
    """Return the windows at normal RMS that are labelled an RMS variation, or show no disturbance at all."""
    disturbed = corrections[corrections.labels != HEALTHY]
    half_cycle_rms = np.sqrt(2 * np.mean(np.stack(np.split(disturbed.windows, 2, axis=1)) ** 2, axis=2))
    has_normal_rms = ((half_cycle_rms > _NORMAL_RMS_PU[0]) & (half_cycle_rms < _NORMAL_RMS_PU[1])).all(axis=0)
    spectrum = np.fft.rfft(disturbed.windows)
    has_low_thd = np.linalg.norm(spectrum[:, 2:], axis=1) < _MAX_BACKGROUND_THD * np.abs(spectrum[:, 1])
    spectrum[:, [0, 1, *_BACKGROUND_ORDERS]] = 0
    is_undistorted = has_low_thd & (np.abs(np.fft.irfft(spectrum)).max(axis=1) < _MAX_RESIDUAL_PU)
    return disturbed[has_normal_rms & (np.isin(disturbed.labels, _RMS_CLASSES) | is_undistorted)].windows


def _select_suspect_classes(classifier: Classifier, labelled: Dataset) -> Dataset:
    """Return the classes with an error in a sample, so that a new model need not classify every window."""
    order = np.random.default_rng(0).permutation(len(labelled))
    rows = [order[labelled.labels[order] == label][:_SAMPLE_PER_CLASS] for label in range(len(CLASSES))]
    sample = labelled[np.concatenate(rows)]
    return labelled[np.isin(labelled.labels, sample.labels[_find_errors(classifier, sample)])]


def find_misclassified(classifier: Classifier, data: SiteData) -> Dataset:
    """Return the windows of `data` to fine-tune on. It is empty if `classifier` is accurate enough."""
    corrections = data.corrections
    error_rate = _find_errors(classifier, corrections).mean() if len(corrections) else 0
    parts = [corrections] if error_rate > 1 - _MIN_CORRECTION_ACCURACY else []
    labelled = _select_suspect_classes(classifier, data.labelled)
    error_counts = np.bincount(labelled.labels[_find_errors(classifier, labelled)], minlength=len(CLASSES))
    class_sizes = np.bincount(labelled.labels, minlength=len(CLASSES))
    thresholds = np.maximum(_MIN_CLASS_ERROR_RATE * class_sizes, _MIN_CLASS_ERROR_COUNT)
    return Dataset.join([*parts, labelled[(error_counts >= thresholds)[labelled.labels]]])
