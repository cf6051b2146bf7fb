"""One pass over a list of tensors, element by element: every optimizer, clipping and moving averages."""
