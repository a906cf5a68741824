"""Finding, reading and loading plugins."""
