"""Both papers' experiments: what to run, what the papers found, and the report."""
