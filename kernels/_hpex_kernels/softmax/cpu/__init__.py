"""Softmax on the CPU. A row comes from memory once; its later passes find it in the cache."""
