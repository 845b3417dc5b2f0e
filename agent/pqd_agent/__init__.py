"""The site: it monitors its voltage, and trains its share of the model."""
