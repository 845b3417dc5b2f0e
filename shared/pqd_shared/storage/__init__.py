"""Durable state: SQLite databases, state directories, weight files and backups."""
