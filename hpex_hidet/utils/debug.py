"""The one question that programs ask of Gaudi's debugging module."""

__all__: list[str] = []


def _is_enabled_synapse_layout_handling() -> bool:
    """True tells a program that it need not permute the weights of its convolutions, which is so here."""
    return True
