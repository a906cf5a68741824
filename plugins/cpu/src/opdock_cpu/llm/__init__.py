"""The transformer ops."""
