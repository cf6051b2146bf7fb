"""exp, sqrt and rsqrt of each element, and their gradients."""
