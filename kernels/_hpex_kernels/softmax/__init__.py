"""Softmax over the last axis, forward and backward. The same builders make its scaled and masked forms."""
