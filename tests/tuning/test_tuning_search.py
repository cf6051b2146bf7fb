"""The search, against a simulated machine whose true times are known."""

import itertools
import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpex_hidet.tuning._search import LEAST_TURNS, median_bounds, search


class Machine:
    """Its pace drifts from round to round, each turn has noise of its own, and one turn in ten is interrupted."""

    def __init__(self, times, seed, noise=0.02, space=None, seconds=math.inf, turn_seconds=0.004):
        self.times, self.noise, self.random, self.rounds = times, noise, random.Random(seed), Counter()
        self.space, self.admitted = space or [{"number": number} for number in range(len(times))], {0}
        self.turn_seconds, self.left = turn_seconds, seconds

    def admit(self, numbers):
        self.admitted.update(numbers)
        self.left -= 3 * self.turn_seconds * len(numbers)
        return numbers

    def seconds_left(self):
        return max(self.left, 0)

    def measure(self, numbers, rounds, seconds):
        assert self.admitted >= {*numbers}
        rounds = max(rounds, min(int(seconds / self.turn_seconds / len(numbers)), 200))
        self.rounds.update(dict.fromkeys(numbers, rounds))
        self.left -= rounds * len(numbers) * self.turn_seconds
        paces = [self.random.lognormvariate(0, 0.05) for _ in range(rounds)]
        return {number: [self.times[number] * pace * self._luck() for pace in paces] for number in numbers}

    def _luck(self):
        return self.random.lognormvariate(0, self.noise) * (2 if self.random.random() < 0.1 else 1)

    def search(self, hints=()):
        return search(self, hints)


def test_noise_does_not_win():
    for noise in (0.01, 0.05, 0.3):
        assert sum(Machine([1.0] * 12, seed, noise).search().number != 0 for seed in range(200)) <= 4


def test_a_gain_too_small_to_outlast_the_process_does_not_win():
    assert {Machine([1.0, 0.99], seed, noise=0.001).search().number for seed in range(20)} == {0}


@given(st.lists(st.floats(0.5, 2), min_size=1, max_size=15), st.integers(0, 1000))
def test_the_pick_is_within_three_percent_of_the_best_and_never_behind_the_default(others, seed):
    times = [1.0, *others]
    assert times[Machine(times, seed).search().number] <= min(1.03 * min(times), 1.0)


def test_the_timing_goes_to_the_close_contenders():
    machine = Machine([1.0, 0.8, 0.81, 0.82, *[1.5] * 8], seed=0)
    verdict = machine.search()
    assert math.isclose(verdict.default_seconds / verdict.seconds, 1.25, rel_tol=0.03)
    assert machine.rounds[verdict.number] > 5 * max(machine.rounds[number] for number in range(4, 12))


def test_a_finalist_that_breaks_gives_way_to_the_next():
    machine = Machine([1.0, 0.5, 0.7], seed=0)
    measure = machine.measure
    machine.measure = lambda numbers, *limits: measure([0] if numbers == [0, 1] else numbers, *limits)
    assert machine.search().number == 2


def wide_machine(seed, **options):
    """256 schedules, in each of whose four fields the last value saves a tenth."""
    space = [dict(zip("abcd", values, strict=True)) for values in itertools.product(range(4), repeat=4)]
    times = [0.9 ** [*schedule.values()].count(3) for schedule in space]
    return Machine(times, seed, space=space, **options)


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_space_is_climbed_and_not_exhausted(seed):
    machine = wide_machine(seed)
    assert machine.search().number == 255 and len(machine.admitted) < 90


@pytest.mark.parametrize("seconds", [0.5, 2, 5])
def test_a_search_keeps_to_its_share(seconds):
    machine = wide_machine(0, seconds=seconds)
    machine.search()
    assert machine.left > -0.1 * seconds and len(machine.admitted) > 4 * seconds


def test_a_call_that_affords_one_challenger_tries_the_hint():
    machine = wide_machine(0, seconds=LEAST_TURNS, turn_seconds=1)
    machine.search([machine.space[255]])
    assert machine.admitted == {0, 255} and machine.left > -LEAST_TURNS / 4


def test_the_bounds_are_those_of_the_sign_test():
    assert median_bounds(range(7)) == (-math.inf, math.inf)
    assert median_bounds(range(8)) == (0, 7)
    assert median_bounds(range(1, 21)) == (4, 17)  # as in the tables, for 99%
