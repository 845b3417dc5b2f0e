"""Aggregation of a closed round, and validation of the candidate model."""
