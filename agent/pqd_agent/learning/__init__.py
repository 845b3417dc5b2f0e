"""A site's labels, training data and model selection."""
