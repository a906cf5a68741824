"""Checking kernels against fp64, and users' ops for side effects."""
