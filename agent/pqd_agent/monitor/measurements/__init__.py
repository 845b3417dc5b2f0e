"""Periodic measurements."""
