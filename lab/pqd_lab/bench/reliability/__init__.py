"""Reliability benchmarks: fault injection, hostile input, large fleets and long runs."""
