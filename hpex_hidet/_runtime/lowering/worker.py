"""The compile worker: reads pickled requests until its parent goes, and answers each with a program."""

import gc
import os
import pickle
import pkgutil
import sys
import traceback
from types import ModuleType

_HIDET_VERSION = "0.6.1"  # we use its internals, and cached programs are keyed by this file
# Hidet imports these for features that we do not use. Without them it loads in a third of the time, and needs
# neither torch nor the 64 MiB of HIP bindings.
_UNUSED = (
    "hip",
    "hip.hip",
    "hidet.cuda.cudnn",
    "hidet.cuda.nccl",
    "hidet.graph.frontend",
    "hidet.graph.frontend.torch",
    "hidet.graph.frontend.torch.utils",
    "hidet.utils.benchmark",
)


class _Unused(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return sys.modules.get(f"{self.__name__}.{name}") or type(name, (), {})


def _import_hidet() -> None:
    sys.modules.update({name: _Unused(name) for name in _UNUSED})
    sys.modules["git"] = None  # type: ignore[assignment]  # Hidet would run git, to place a cache that we never use
    gc.disable()
    import hidet

    if hidet.__version__ != _HIDET_VERSION:
        sys.exit(f"hpex_hidet needs Hidet {_HIDET_VERSION}, found {hidet.__version__}")
    gc.freeze()
    gc.set_threshold(100_000)  # the IR is many small objects, and has few cycles
    gc.enable()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the replies
    _import_hidet()
    from hpex_hidet._runtime.lowering.lower import lower

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        builder, problem, schedule, target = pickle.load(sys.stdin.buffer)
        reply: object
        try:
            reply = lower(pkgutil.resolve_name(builder)(problem, schedule, target), target)
        except Exception:
            reply = traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
