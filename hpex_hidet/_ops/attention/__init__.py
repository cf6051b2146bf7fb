"""Scaled dot-product attention. The ops take tensors of rank 4, and `call` brings a caller's arguments to them."""
