"""The code that runs on the vector cores. It imports only Triton, so Huawei's compiler can check it without torch.

Three things that Triton-Ascend does shape all of it:

- A load or store whose addresses are evenly spaced and whose mask is a rectangle becomes one DMA.
- Any other mask, and any mask of a gather, is dropped: the whole tile is accessed, and the mask only selects among the
  values. So a gather has no mask here, and every one of its addresses is in bounds.
- Each variant needs its own plan of the on-chip buffer (UB). So options are run-time scalars, which cost one branch a
  tile, and a variant is only a dtype and a tile. A pointer that an option leaves unused is never read or written.
"""
