"""The site's databases. All of the agent's SQL is here."""
