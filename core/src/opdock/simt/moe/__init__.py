"""The mixture-of-experts kernels."""
