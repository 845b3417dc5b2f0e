"""SQL that only fixtures and audits run on the product's databases."""
