"""Packet captures, and the IEC 61850-9-2LE sampled values in them."""
