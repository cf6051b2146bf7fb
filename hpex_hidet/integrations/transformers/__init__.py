"""Our kernels in Hugging Face models.

`patch` puts our kernels into one loaded model. Importing this module also lets other models ask
for our attention alone, with `attn_implementation="hpex_hidet"`, and lets `from_pretrained` open checkpoints with small
weights.
"""

try:
    from hpex_hidet.integrations.transformers import _attention, _experts, _loading
except ModuleNotFoundError as _error:
    if _error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "hpex_hidet's Hugging Face integration needs transformers: pip install transformers", name="transformers"
    ) from None

from hpex_hidet.integrations.transformers._patch import patch, report, unpatch

__all__ = ["patch", "report", "unpatch"]

_attention.register()
_experts.register()
_loading.register()
