"""Gradient checkpointing recomputes with the right arguments.

It calls a private function of torch's without the argument `early_stop`, which every torch that we support takes
there. The layer's first argument would be taken for it, and backward would recompute with the rest shifted by one.
"""

from hpex_hidet.gaudi._optimum.changes import Edit

CHANGES = [Edit(".gradient_checkpointing", "function, preserve, context_fn, determinism_check, debug,", "{} True,")]
