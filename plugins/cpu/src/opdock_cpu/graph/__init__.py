"""The graph ops."""
