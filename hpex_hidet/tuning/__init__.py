"""Finding the fastest schedule of each kernel for your shapes and your device, and looking inside a call."""

__all__: list[str] = []
