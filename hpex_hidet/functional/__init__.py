"""Our kernels under the names and signatures of `torch.nn.functional`."""

from hpex_hidet.functional._activations import *  # noqa: F403
from hpex_hidet.functional._attention import *  # noqa: F403
from hpex_hidet.functional._experts import *  # noqa: F403
from hpex_hidet.functional._linear import *  # noqa: F403
from hpex_hidet.functional._losses import *  # noqa: F403
from hpex_hidet.functional._norms import *  # noqa: F403
from hpex_hidet.functional._quantized import *  # noqa: F403
from hpex_hidet.functional._softmax import *  # noqa: F403

__all__ = [name for name in dir() if not name.startswith("_")]
