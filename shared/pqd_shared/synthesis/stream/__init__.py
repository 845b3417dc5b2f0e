"""A simulated continuous voltage, for the demo source, the benchmarks and the tests."""
