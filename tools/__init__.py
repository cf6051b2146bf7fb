"""For maintainers, and so not in the wheel."""
