"""Enrolment, site sessions and rounds, as a state machine without I/O."""
