"""CUDA graphs without a GPU. As real ones do, they compute nothing during capture and replay on fixed addresses."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hpex_hidet._runtime import card
from hpex_hidet.hpu.graphs import _cuda


def _fixed(tensor):
    return tensor.detach()


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.originals, self.random_state = [], {}, torch.get_rng_state()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage())._cdata not in self.originals:
                self.originals[storage._cdata] = storage, storage.clone()
        result = op(*args, **kwargs)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *tree_map_only(torch.Tensor, _fixed, (args, kwargs, result))))
        return result

    def undo(self):
        torch.set_rng_state(self.random_state)
        for storage, original in self.originals.values():
            storage[: original.nbytes()].copy_(original)
        for op, _, _, result in self.calls:
            for tensor in () if op._schema.is_mutable else tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    tensor.untyped_storage().fill_(255)

    def replay(self):
        with torch.no_grad(), torch._C._DisableAutocast():
            for op, args, kwargs, captured in self.calls:
                for old, new in zip(tree_leaves(captured), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.numel() and not op._schema.is_mutable:
                        old.untyped_storage().copy_(new.untyped_storage())


@contextmanager
def cuda_graphs(fails=False):
    """Presents the host as a GPU to the graphs. Yields the list of `CUDAGraph`s made, with torch's real signatures."""
    graphs, real = [], torch.cuda.CUDAGraph
    default, side = (mock.create_autospec(torch.cuda.Stream, instance=True) for _ in range(2))
    current = [default]

    def new_graph():
        graph, capture = mock.create_autospec(real, instance=True), _Capture()

        def begin(*_, **__):
            assert current[0] is side, "CUDA refuses to capture the default stream"
            assert torch.cuda.current_blas_handle.called, "a cold capture fails in cublasCreate"
            capture.random_state = torch.get_rng_state()
            capture.__enter__()

        def end():
            capture.__exit__(None, None, None)
            capture.undo()
            if fails and graph is graphs[0]:
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nmore")

        graph.capture_begin.side_effect, graph.capture_end.side_effect = begin, end
        graph.replay.side_effect = capture.replay
        graphs.append(graph)
        return graph

    effects = {
        "CUDAGraph": new_graph,
        "Stream": lambda *_: side,
        "current_stream": lambda *_: current[0],
        "set_stream": lambda stream: current.__setitem__(0, stream),
        "current_blas_handle": lambda: 1,
        "graph_pool_handle": lambda: (0, 1),
        "device": lambda _: ExitStack(),
    }
    card.device()  # which stays the host
    with ExitStack() as patches:
        for name, effect in effects.items():
            patches.enter_context(mock.patch.object(torch.cuda, name, autospec=True, side_effect=effect))
        for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
            patches.enter_context(mock.patch.object(torch._C, name, lambda device, pool: None))
        patches.enter_context(mock.patch.object(card, "is_gpu", return_value=True))
        patches.callback(_cuda._side_stream.cache_clear)
        yield graphs
    assert current[0] is default
