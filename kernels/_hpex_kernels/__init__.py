"""The kernels, in Hidet Script. Nothing here knows of torch.

Each family has `schedule.py` (plain data, importable without Hidet), and `cuda` and `cpu`, which build its programs.
"""
