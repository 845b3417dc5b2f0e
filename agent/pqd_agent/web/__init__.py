"""The agent's pages, JSON API and metrics."""
