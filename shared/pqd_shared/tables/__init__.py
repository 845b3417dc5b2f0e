"""Readers of numeric tables: delimited text, .npy files and window files."""
