"""The tools that find changing shapes, and the programs that those need."""

from hpex_hidet.utils.experimental._recompilation import detect_recompilation_auto_model
from hpex_hidet.utils.experimental._shapes import const_shape_dataloader, data_dynamicity

__all__ = ["const_shape_dataloader", "data_dynamicity", "detect_recompilation_auto_model"]
