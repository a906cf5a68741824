"""A simulated accelerator: real PrivateUse1 tensors on host memory, with streams that expose a missing wait.

This package rests on torch's and Triton's private interfaces. tests/simulator fails when one of them moves.
"""
