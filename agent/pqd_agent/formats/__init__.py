"""Recordings: one reader for each format in `registry.FORMATS`, and their conversion to circuits."""
