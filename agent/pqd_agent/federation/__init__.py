"""The federated learning client of a site."""
