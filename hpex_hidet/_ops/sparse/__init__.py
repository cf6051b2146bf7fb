"""FBGEMM's ops on jagged tensors."""
