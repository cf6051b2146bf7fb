"""Sums pieces of one axis of a dense tensor, in float32. A long axis takes several launches."""
