"""The steps that kernels for sm_90a are made of: warp roles, pipes, TMA copies and `wgmma` products."""
