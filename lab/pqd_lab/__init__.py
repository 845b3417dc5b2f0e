"""Experiments: the demo, simulation, attacks, the papers and benchmarks."""
