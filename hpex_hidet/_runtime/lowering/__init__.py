"""Hidet Script to C++. Only `client` runs in the user's process; the rest runs in the compile worker."""
