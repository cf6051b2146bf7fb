"""Connectionist temporal classification: the loss and its gradient.

A target of S labels has S + 1 pairs of states. Pair i is the blank before label i and that label; the last pair's
label is a dummy. A sweep carries each state's probability through the frames. The sweep from the last frame back is
the same as that of the reversed target on the reversed frames, so one function serves both directions.

Forward keeps nothing. Backward sweeps both ways, and multiplies the two into the share of the alignments that pass
through each label in each frame. The blank's share is what the labels leave.
"""
