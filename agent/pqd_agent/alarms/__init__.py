"""Alarms over MQTT, and their silences."""
