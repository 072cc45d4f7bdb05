"""Built-in plans: graph rewrites, kernel rewrites and vendor settings."""
