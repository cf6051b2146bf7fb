"""A mixture of gated experts: route, two grouped products, and a weighted sum."""
