"""The graph kernels. Every op is made of two steps: a reduction at each node, and a value for each edge."""
