"""Runs a sample under schedules other than the default.

Every schedule on every problem would take hours. So most samples take the default and one other, which their label
draws, and a few representative ones take them all.
"""

import dataclasses
import itertools
import math
import re
import zlib
from collections import Counter

from _hpex_kernels.kernel import Target
from helpers import assert_accurate, recorded
from hpex_hidet._cases.case import Inputs
from hpex_hidet._runtime import compiler, events, plans
from hpex_hidet._runtime.emulator.launcher import Emulator


def load_without_mending(build, device):
    """Attention's last stage would make good a NaN, or an unwritten row, that the schedule had left."""
    program = compiler.compiled(build)
    stages = [stage for stage in program.stages if "_mend" not in stage.name]
    return device.load(dataclasses.replace(program, stages=stages))


def run_schedule(sample, pick, hosts=(None,)):
    """Checks the sample on each host, with `pick(space)` for each kernel. Returns the programs that ran."""
    for host in hosts:
        forced = plans.override(host=host, chooser=lambda kernel, space: pick(space), loader=load_without_mending)
        with forced, recorded(events.Launched) as seen:
            assert_accurate(sample, Inputs("cpu"))
    assert seen
    return list(dict.fromkeys(launch.build for launch in seen))


def run_two_schedules(sample, hosts_for=lambda turn: [None]):
    draw = zlib.crc32(sample.label.encode())
    picks = (lambda space: space[0], lambda space: space[-1 - draw % max(len(space) - 1, 1)])
    return {build for turn, pick in enumerate(picks) for build in run_schedule(sample, pick, hosts_for(turn))}


def run_every_schedule(sample, hosts_for=lambda turn: [None]):
    builds, sizes = set(), [1]
    for turn in itertools.takewhile(lambda turn: turn < max(sizes), itertools.count()):

        def pick(space, turn=turn):
            sizes.append(len(space))
            return space[turn % len(space)]

        builds.update(run_schedule(sample, pick, hosts_for(turn)))
    return builds


def covering(turn):
    """A chooser for wide spaces. Its first six turns together give each field each of its values, the default first."""

    def choose(kernel, space):
        chosen, unseen = [space[0]], {item for schedule in space for item in enumerate(schedule)}
        while unseen := unseen - {*enumerate(chosen[-1])}:
            chosen.append(max(space, key=lambda schedule: len(unseen & {*enumerate(schedule)})))
        assert len(chosen) <= 6
        return chosen[turn % len(chosen)]

    return choose


def emulated(arch, orders=None):
    """For `hosts_for`. Without `orders` of threads, the schedules take them in turn."""
    return lambda turn: [plans.emulator(arch, order) for order in orders or [turn + 1]]


def assert_no_spills(builds, *archs):
    for build, arch in itertools.product(builds, archs):
        log = compiler.compiled(dataclasses.replace(build, target=Target("cuda", arch))).log
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, f"{build} for {arch}: {log}"
        # ptxas's notes that it has serialised `wgmma`, added a wait for one, or ignored `setmaxnreg`
        assert "(C75" not in log, f"{build} for {arch}: {log}"


def run_hopper_schedules(sample, is_hoppers, orders=range(3), most=None):
    """Checks the schedules that `is_hoppers` picks out, in each order of threads, and what NVRTC makes of them.
    Returns the bank conflicts of each stage that has any."""
    counts, conflicts = [1], Counter()
    for turn in itertools.takewhile(lambda turn: turn < min(max(counts), most or math.inf), itertools.count()):

        def pick(space, turn=turn):
            own = [schedule for schedule in space if is_hoppers(schedule)]
            counts.append(len(own))
            return own[turn % len(own)] if own else space[0]

        hosts = [Emulator("sm_90a", order) for order in orders]
        builds = [build for build in run_schedule(sample, pick, hosts) if is_hoppers(build.schedule)]
        assert builds
        assert_no_spills(builds, "sm_90a")
        conflicts += hosts[0].bank_conflicts
    return conflicts
