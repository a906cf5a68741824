"""The graph ops, all made of two kernels: one writes a term for each edge, and one reduces terms at the nodes."""
