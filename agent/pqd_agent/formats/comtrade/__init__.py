"""COMTRADE (IEEE C37.111): reading and writing."""
