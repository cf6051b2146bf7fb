"""A GPU. Every call names its device, because Gaudi scripts overwrite `torch.cuda.current_device`."""

import functools
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import torch

from hpex_hidet.hpu._backends.facts import Allocations, Defragmentations, Hardware
from hpex_hidet.hpu._untraced import untraced

_MADE, _FREED = "allocation.all.allocated", "allocation.all.freed"
_RETRIES, _FAILURES = "num_alloc_retries", "num_ooms"


@untraced
class Cuda:
    memory_label = "CUDA tensors"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._before_resets = Counter[str]()
        self._largest_seen = 0

    @functools.cached_property
    def hardware(self) -> Hardware:
        gpu = torch.cuda.get_device_properties(self.device)
        return Hardware(gpu.name, f"{gpu.major}.{gpu.minor}", gpu.total_memory, gpu.multi_processor_count)

    @property
    def generator(self) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[self.device.index]

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def supports_bfloat16(self) -> bool:
        return torch.cuda.get_device_properties(self.device).major >= 8

    def utilization(self) -> int:
        return torch.cuda.utilization(self.device)

    def sync_debug_mode(self) -> int:
        return torch.cuda.get_sync_debug_mode()

    def set_sync_debug_mode(self, mode: int) -> None:
        torch.cuda.set_sync_debug_mode(mode)

    def new_stream(self, priority: int) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device, priority)

    def adopt_stream(self, stream: torch.Stream) -> torch.cuda.Stream:
        return torch.cuda.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )

    def default_stream(self) -> torch.cuda.Stream:
        return torch.cuda.default_stream(self.device)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def set_stream(self, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def new_event(self, enable_timing: bool) -> torch.cuda.Event:
        return torch.cuda.Event(enable_timing=enable_timing)

    def _statistics(self) -> Counter[str]:
        return Counter(torch.cuda.memory_stats(self.device))

    def bytes_in_use(self) -> int:
        return self._statistics()["allocated_bytes.all.current"]

    def peak_bytes(self) -> int:
        return self._statistics()["allocated_bytes.all.peak"]

    def free_bytes(self) -> int:
        """A Gaudi belongs to one process. A GPU also holds CUDA's context, and perhaps other programs."""
        now = self._statistics()
        cached = now["reserved_bytes.all.current"] - now["allocated_bytes.all.current"]
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def _largest_live_block(self) -> int:
        segments = (segment for segment in torch.cuda.memory_snapshot() if segment["device"] == self.device.index)
        blocks = (block for segment in segments for block in segment["blocks"])
        return max((block["size"] for block in blocks if block["state"] == "active_allocated"), default=0)

    def allocations(self) -> Allocations:
        now, earlier = self._statistics(), self._before_resets
        self._largest_seen = max(self._largest_seen, self._largest_live_block())
        made, freed = now[_MADE], now[_FREED]
        return Allocations(made, freed, self._largest_seen, earlier[_MADE] + made, earlier[_FREED] + freed)

    def defragmentations(self) -> Defragmentations:
        """When an allocation fails, torch gives its cached blocks back to the driver and tries again."""
        now, earlier = self._statistics(), self._before_resets
        tried = earlier[_RETRIES] + now[_RETRIES]
        return Defragmentations(tried, failed=min(tried, earlier[_FAILURES] + now[_FAILURES]))

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def reset_counts(self) -> None:
        now = self._statistics()
        torch.cuda.reset_accumulated_memory_stats(self.device)
        self._before_resets.update({key: now[key] for key in (_MADE, _FREED, _RETRIES, _FAILURES)})
        self._largest_seen = 0

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
