"""Output, signals, flags and secrets for the three commands."""
