"""The robustness of `sentry`, and a site's gain from federation. docs/benchmarks.md has the figures."""
