"""Gaudi's inference environment. Its mode only steers Gaudi's graph compiler, so all that is left is the folding."""

from torch import nn

from hpex_hidet.core._folding import fold_batch_norms
from hpex_hidet.hpu._arguments import check_module


def hpu_set_env(model: nn.Module | None = None) -> nn.Module | None:
    """Folds the batch norms of a model in `eval` mode into its convolutions, in place, and returns it.

    A model that torch.fx cannot trace is returned as it is, with a warning.
    """
    check_module("model", model, optional=True)
    if model is not None:
        fold_batch_norms(model)
    return model


def hpu_reset_env() -> None:
    """Has no meaning here. A folded model stays folded."""


hpu_set_inference_env, hpu_teardown_inference_env = hpu_set_env, hpu_reset_env
