"""A mixture of gated experts, whose matrices come as lists and stay where they are."""
