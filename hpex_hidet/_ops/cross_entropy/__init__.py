"""Cross entropy, of logits or of a linear layer whose logits are never all held."""
