"""The emulator in a GPU's place, so that programs are checked at first use, with faults planted in some of them."""

import os
import time
import warnings
from contextlib import contextmanager

from hpex_hidet._runtime.device import DriverError
from hpex_hidet._runtime.emulator.launcher import Emulator


class Card(Emulator):
    """`fault` names a method. It gets the first `count` programs whose source has the text `where`."""

    def __init__(self, arch="sm_90", fault=None, where="", count=100, is_hardware=False):
        super().__init__(arch)
        self.fault, self.where, self.count, self.is_hardware = fault, where, count, is_hardware
        self.faulty_sources = set()

    def load(self, program):
        if self.fault and self.where in program.source and len(self.faulty_sources) < self.count:
            self.faulty_sources.add(program.source)
        launch = super().load(program)
        return getattr(self, self.fault)(launch) if program.source in self.faulty_sources else launch

    def wrong(self, launch):
        def run(tensors, scalars):
            before = [tensor.clone() if hasattr(tensor, "clone") else None for tensor in tensors]
            launch(tensors, scalars)
            for old, new in zip(before, tensors, strict=True):
                if old is not None and new.is_floating_point() and not new.equal(old):
                    new.copy_(new.float() * 1.25)

        return run

    def idle(self, launch):
        return lambda tensors, scalars: None

    def unloadable(self, launch):
        raise DriverError("cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE")

    def faulting(self, launch):
        def run(tensors, scalars):
            raise DriverError("cuLaunchKernel failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

        return run

    def hanging(self, launch):
        return lambda tensors, scalars: time.sleep(3600)

    def crashing(self, launch):
        return lambda tensors, scalars: os.abort()

    def slow(self, launch):
        return lambda tensors, scalars: (time.sleep(0.02), launch(tensors, scalars))


@contextmanager
def our_warnings():
    """Gives a list that holds their messages once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as seen:
        yield messages
    messages += [str(warning.message) for warning in seen if str(warning.message).startswith("hpex_hidet")]
