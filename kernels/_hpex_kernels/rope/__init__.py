"""Rotary position embedding. The input's gradient is the same program with the rotation transposed.

The tables' gradients have a kernel of their own. There a token is an entry of the position ids, or without them a row
of the tables. Its uses are the rows of the input that it is broadcast to, such as its heads. With ids, the tokens
`order[bounds[r]:bounds[r + 1]]` are those at position r.
"""
