"""RMSNorm over the last axis, forward and backward."""
