"""The mixture-of-experts ops."""
