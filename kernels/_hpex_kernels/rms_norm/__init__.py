"""RMSNorm and LayerNorm over the last axis, forward and backward."""
