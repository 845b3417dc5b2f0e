"""The coordinator's HTTP interface: pages, JSON API and Prometheus metrics."""
