"""`torch.compile` finds "hpu_backend" by itself, so importing this is allowed but not needed."""
