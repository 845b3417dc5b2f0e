"""Comparisons with alternative libraries, one to a module. See docs/benchmarks.md."""
