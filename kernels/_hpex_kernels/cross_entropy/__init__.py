"""The cross entropy of rows of logits and its gradient, and the scaling of gradients that were worked out early."""
