"""The figures that the two papers report, in per cent. None stands where a paper shows only a plot."""

Row = tuple[float | None, ...]  # With 0, 10, 20, 30 and 40 % of the sites attacking.

# "Robust Federated-Learning-Based Classifier for Smart Grid Power Quality Disturbances"
WEIGHTS = {"cnn": 107_791, "lstm": 61_201, "cnn-lstm": 145_073}
CENTRAL = {  # Accuracy, precision, F1, recall, FA and HD.
    "cnn": (92.86, 92.81, 92.72, 92.73, 0.45, 92.28),
    "lstm": (68.5, 69.93, 67.86, 68.57, 1.97, 66.6),
    "cnn-lstm": (97, 96.95, 96.84, 96.83, 0.19, 96.64),
}
FEDERATED = (96.05, 95, 94, None, 4, 92)
TARGET_RECALL: dict[str, Row] = {"fedavg": (96, 0, 0, 0, None), "median": (None, 93, 93, 93, 93)}

# (table's number, attack, defense): its rows. Accuracy is from the text beside each table.
TABLES: dict[tuple[int, str, str], dict[str, Row]] = {
    (3, "random-labels", "fedavg"): {
        "accuracy": (96.05, None, None, None, 89.9),
        "hd": (92, 90.6, 87.6, 86.4, 80.6),
        "precision": (95, 95, 94.1, 93.5, 90.7),
        "f1": (94, 95, 93.4, 92.9, 89.8),
        "false_alarm": (4, 4.5, 5.9, 6.3, 9.3),
    },
    (4, "outlier-relabel", "fedavg"): {
        "accuracy": (95.7, 93.3, 85.86, 82.14, 42.67),
        "hd": (92, 87.3, 80, 67.2, 21.5),
        "precision": (95, 93, 90, 85, 54),
        "f1": (94, 93, 89, 84, 43),
        "false_alarm": (4, 5, 9, 15, 21),
    },
    (5, "feature-scaling", "fedavg"): {
        "accuracy": (96.05, 88.5, 74.4, 57.2, 47.4),
        "hd": (92, 72.5, 52.5, 25.2, 2.4),
        "precision": (95, 84, 78, 62, 49),
        "f1": (94, 83, 70, 57, 41),
        "false_alarm": (4, 16, 22, 32, 45),
    },
    (6, "outlier-replacement", "fedavg"): {
        "accuracy": (96, 5.88, None, None, None),
        "hd": (92, 0, 0, 0, 0),
        "precision": (95, 0, 0, 0, 0),
        "f1": (94, 2, 1, 1, 0),
        "false_alarm": (4, 6, 6, 6, 6),
    },
    (7, "random-labels", "median"): {
        "accuracy": (96.3, None, None, None, 93.4),
        "hd": (92.26, 91.95, 89.96, 90.8, 89.08),
        "precision": (95.57, 95.83, 94.06, 94.96, 93.69),
        "f1": (95.3, 95.7, 94.09, 94.83, 93.38),
        "false_alarm": (4, 4.02, 4.1, 4.05, 4.3),
    },
    (8, "outlier-relabel", "median"): {
        "accuracy": (96.36, None, None, None, 90.85),
        "hd": (92.46, 91, 88.44, 86.49, 86.05),
        "precision": (96.42, 95.18, 93.36, 92.5, 91.42),
        "f1": (96.32, 95.03, 92.93, 90.8, 90.7),
        "false_alarm": (3.9, 4, 4.5, 4.63, 4.8),
    },
    (9, "feature-scaling", "median"): {
        "accuracy": (None, None, None, None, None),
        "hd": (92.49, 92, 91, 90.35, 88),
        "precision": (96.6, 96.13, 95.52, 95.01, 93.3),
        "f1": (96.7, 96, 95.4, 94.9, 92.8),
        "false_alarm": (4.01, 4, 4.2, 4.45, 4.6),
    },
    (10, "outlier-replacement", "median"): {
        "accuracy": (96.4, None, None, None, 89.09),
        "hd": (92.5, 90.7, 86.53, 84.83, 84.19),
        "precision": (96.5, 95.06, 92.4, 90.4, 89.61),
        "f1": (96.3, 94.9, 90.98, 89.48, 88.97),
        "false_alarm": (3.9, 4.1, 4.56, 4.78, 4.9),
    },
}

# "FLAegis: A Two-Layer Defense Framework for Federated Learning Against Poisoning Attacks", on FEMNIST.
DETECTION: dict[str, dict[str, Row]] = {  # Its Table IV.
    "flaegis": {
        "lie": (76.34, 100, 100, 100, 100),
        "statopt": (81.55, 100, 100, 100, 100),
        "label-flip": (76.5, 100, 100, 100, 100),
        "min-max": (76.63, 72.58, 97.43, 99.21, 97.16),
        "min-sum": (81.05, 72.54, 95.36, 98.64, 99.36),
        "mimic": (81.2, 94.16, 86.76, 83.24, 82.16),
    },
    "flaegis-no-sax": {
        "lie": (81.69, 100, 100, 100, 100),
        "statopt": (77.37, 100, 100, 100, 100),
        "label-flip": (78.15, 100, 100, 100, 100),
        "min-max": (73.66, 72.58, 91.17, 94.44, 92.86),
        "min-sum": (80.57, 73.45, 92.41, 93.35, 92.71),
        "mimic": (80.25, 100, 100, 100, 100),
    },
}
FEMNIST_ACCURACY: dict[str, dict[str, Row]] = {  # Its Table V.
    "flaegis": {
        "lie": (83.19, 83.75, 83.57, 83.97, 83.8),
        "statopt": (83.56, 83.46, 83.57, 83.59, 83.66),
        "label-flip": (83.41, 83.4, 83.46, 83.36, 83.92),
        "min-max": (83.61, 83.3, 83.28, 83.66, 82.53),
        "min-sum": (83.47, 83.29, 83.41, 83.66, 83.25),
        "mimic": (83.4, 83.6, 83.45, 82.97, 81.52),
    },
    "flaegis-no-sax": {
        "lie": (83.21, 83.17, 83.37, 83.41, 83.04),
        "statopt": (83.14, 83.1, 83.03, 83.05, 83.26),
        "label-flip": (83.27, 83.39, 83.05, 83.02, 83.1),
        "min-max": (83.52, 83.12, 82.46, 81.03, 77.52),
        "min-sum": (83.41, 82.94, 82.24, 80.58, 78.41),
        "mimic": (83.1, 84.11, 84.1, 83.97, 83.27),
    },
    "flaegis-no-fft": {
        "lie": (83.91, 83.92, 84.1, 83.61, 84.28),
        "statopt": (84.23, 83.8, 83.76, 83.69, 84.84),
        "label-flip": (84.37, 83.81, 84.22, 83.83, 84.91),
        "min-max": (83.71, 80.86, 83.66, 84.16, 83.88),
        "min-sum": (83.93, 80.46, 83.95, 84.02, 84.14),
        "mimic": (83.61, 77.53, 72.56, 65.4, 59.24),
    },
}
