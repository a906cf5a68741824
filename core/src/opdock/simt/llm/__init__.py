"""The transformer kernels."""
