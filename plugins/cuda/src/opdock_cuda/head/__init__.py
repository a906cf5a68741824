"""A language model's head on matrix products that read their sizes on the device, and finish the logits in registers.

So ignored rows are left out with no host sync, and no kernel passes over the logits. The products are in `hopper`.
"""
