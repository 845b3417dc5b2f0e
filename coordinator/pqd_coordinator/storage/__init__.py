"""The coordinator's database, model files and backups. All of its SQL is in this package."""
