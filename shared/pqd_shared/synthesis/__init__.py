"""Synthetic signals. `windows` and `stream` share no mathematics, so each tests the other."""
