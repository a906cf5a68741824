"""Choosing the kernel for a call."""
