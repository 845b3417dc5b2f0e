"""The coordinator: it runs federated rounds, filters poisoned updates and publishes the global model."""
