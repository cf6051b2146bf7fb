"""Where the card is the CPU, what makes it a device apart from the host. See docs/internals.md."""
