"""The bookkeeping of FP8's delayed scaling. It stays on the device, so the host never waits and graphs replay it."""
