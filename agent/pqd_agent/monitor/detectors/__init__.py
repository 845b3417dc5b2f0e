"""Event detectors."""
