"""Sizes and addresses that come from bad data. The CPU raises, and CUDA stays within the emulator's guard pages."""

import itertools

import pytest
import torch
from hypothesis import strategies as st
from torch import int32, int64

from helpers import property_test
from hpex_hidet._ops.sparse import reference
from hpex_hidet._ops.sparse.cases.jagged import offsets_of
from hpex_hidet._runtime import plans
from hpex_hidet.kernels import fbgemm

widths = pytest.mark.parametrize("dtype", [int32, int64], ids=str)
LENGTHS = st.lists(st.sampled_from([0, 0, 1, 3, 17, 900]), min_size=4, max_size=40)
EXTREMES = [-1, -2, 1, 5, 41, 5000, 2**30, 2**31 - 1, 2**31, -(2**31), 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
DAMAGE = st.lists(st.tuples(st.integers(0, 9), st.integers(-1, 99), st.sampled_from(EXTREMES)), min_size=1, max_size=3)


@pytest.fixture(params=["cpu", "guard after", "guard before"])
def is_cpu(request):
    order = {"guard after": 2, "guard before": 3}.get(request.param)
    with plans.override(host=order and plans.emulator("sm_90", order)):
        yield order is None


def damage(tensors, changes):
    for which, at, value in changes:
        tensor = tensors[which % len(tensors)].view(-1)
        limits = torch.iinfo(tensor.dtype)
        tensor[at % len(tensor)] = min(max(value, limits.min), limits.max)


@widths
@property_test(lengths=LENGTHS, changes=DAMAGE, is_flat=st.booleans(), told=st.sampled_from([None, 0, 0, -1, 9]))
def test_bad_lengths_picks_and_sizes(is_cpu, dtype, lengths, changes, is_flat, told):
    lengths = torch.tensor(lengths, dtype=dtype) if is_flat else torch.tensor(lengths[:4], dtype=dtype).view(2, 2)
    count, permute = int(lengths.sum()), torch.arange(len(lengths), dtype=int32).flip(0)
    indices, weights = torch.arange(count, dtype=dtype) + 1, torch.ones(count, requires_grad=True)
    damage([lengths, permute], changes[1:] if told else changes)
    arguments = permute, lengths, indices, weights, None if told is None else max(count + told, 0)
    function = fbgemm.permute_1D_sparse_data if is_flat else fbgemm.permute_2D_sparse_data

    sizes = [sum(row) for row in lengths.view(len(lengths), -1).tolist()]
    is_sound = lengths.min() >= 0 and sum(sizes) == count and all(0 <= pick < len(sizes) for pick in permute.tolist())
    if is_sound and arguments[-1] in (None, sum(sizes[pick] for pick in permute)):
        assert all(map(torch.equal, function(*arguments), reference.permute_segments(*arguments)))
    elif is_cpu or told is None:
        with pytest.raises((ValueError, IndexError), match=r"^(lengths|permute|permuted_lengths_sum) must"):
            function(*arguments)
    else:
        results = function(*arguments)
        assert [len(result) for result in results] == [len(permute), arguments[-1], arguments[-1]]
        assert not any(result.any() for result in (*results, *torch.autograd.grad(results[2].sum(), weights)))


@pytest.mark.parametrize(
    "lengths", [[2**63 - 1, 2**63 - 1, 5], [2**32 + 1, 1, 1], [2**31 - 1, 2**31 - 1, 5], [4, -1, 0]]
)
def test_lengths_whose_sum_wraps_round_to_the_right_one(is_cpu, lengths):
    with pytest.raises(ValueError, match=r"^lengths must"):
        fbgemm.permute_1D_sparse_data(torch.tensor([0], dtype=int32), torch.tensor(lengths), torch.arange(3))


def test_repeats_whose_sum_overflows(is_cpu):
    with pytest.raises(ValueError, match=r"permute may pick at most 2\*\*30"):
        fbgemm.permute_1D_sparse_data(torch.zeros(2**15, dtype=int32), torch.tensor([2**17]), torch.arange(2**17))


def test_a_size_that_is_too_small_for_repeats():
    arguments = torch.tensor([1, 1], dtype=int32), torch.tensor([[2], [3]]), torch.arange(5), None
    with pytest.raises(ValueError, match="permuted_lengths_sum must be the sum of the permuted lengths, 6, got 5"):
        fbgemm.permute_2D_sparse_data(*arguments, 5)


@widths
@property_test(lengths=LENGTHS, changes=DAMAGE, excess=st.sampled_from([0, 0, 0, -1, 700]))
def test_bad_offsets_in_an_expansion(is_cpu, dtype, lengths, changes, excess):
    lengths, permute = torch.tensor(lengths, dtype=dtype), torch.arange(len(lengths), dtype=dtype).flip(0)
    tensors, size = [permute, offsets_of(lengths), offsets_of(lengths[permute])], max(int(lengths.sum()) + excess, 0)
    damage(tensors, changes)
    picks, starts, offsets = (tensor.tolist() for tensor in tensors)
    rise = all(values == sorted(values) for values in ([0, *starts], offsets))
    if is_cpu and not (rise and (offsets[0], offsets[-1]) == (0, size) and all(0 <= p < len(picks) for p in picks)):
        with pytest.raises((ValueError, IndexError), match=r"^(permute|input_offsets|output_offsets) must"):
            fbgemm.expand_into_jagged_permute(*tensors, size)
        return
    allowed, modulus = [set() if rise else {0} for _ in range(size)], 2 ** torch.iinfo(dtype).bits
    for pick, (begin, end) in zip(picks, itertools.pairwise(offsets), strict=True):
        for at in range(max(begin, 0), min(end, size)):
            allowed[at].add((starts[pick] + at - begin) % modulus if 0 <= pick < len(picks) else 0)
    result = fbgemm.expand_into_jagged_permute(*tensors, size).tolist()
    assert all(value % modulus in (options or {0}) for value, options in zip(result, allowed, strict=True))


def test_an_expansion_is_checked_again_when_its_shapes_repeat():
    starts, offsets = torch.tensor([0, 2, 3], dtype=int32), torch.tensor([0, 1, 3], dtype=int32)

    def expand(*picks):
        return fbgemm.expand_into_jagged_permute(torch.tensor(picks, dtype=int32), starts, offsets, 3).tolist()

    for _ in range(2):
        assert expand(1, 0) == [2, 0, 1]
        with pytest.raises(IndexError, match="permute must be at least 0 and below 2, got 2"):
            expand(2, 0)


def test_an_expansion_of_no_segments_into_some_items():
    arguments = *(torch.zeros(count, dtype=int32) for count in (0, 1, 1)), 9
    with pytest.raises(ValueError, match="output_offsets must run from 0 to output_size, 9, got 0 to 0"):
        fbgemm.expand_into_jagged_permute(*arguments)
    with plans.override(host=plans.emulator("sm_90")):
        assert fbgemm.expand_into_jagged_permute(*arguments).tolist() == [0] * 9


@property_test(changes=DAMAGE, dims=st.sampled_from([3, 8]), picks=st.sampled_from([4, 200]))
def test_bad_features(is_cpu, changes, dims, picks):
    x, indices = torch.ones(5, 4 * dims, requires_grad=True), torch.arange(picks) % 4
    fbgemm.split_permute_cat(x, indices, 5, 4, dims)  # a call of the same shapes then takes a shortcut
    damage([indices], [*changes, (0, 2, 4)])
    if is_cpu:
        with pytest.raises(IndexError, match="indices must be at least 0 and below 4"):
            fbgemm.split_permute_cat(x, indices, 5, 4, dims)
        return
    y, is_valid = fbgemm.split_permute_cat(x, indices, 5, 4, dims), (indices >= 0) & (indices < 4)
    uses = indices[is_valid].bincount(minlength=4)
    for result, expected in ((y, is_valid), (torch.autograd.grad(y.sum(), x)[0], uses)):
        assert torch.equal(result, expected.float().repeat_interleave(dims).expand(5, -1))


@widths
@property_test(lengths=LENGTHS, changes=DAMAGE, mode=st.sampled_from([0, 1, 1, 2]))
def test_any_data_in_a_bounds_check(is_cpu, dtype, lengths, changes, mode):
    offsets = offsets_of(torch.tensor([*lengths[: len(lengths) // 2 * 2], 1, 0], dtype=dtype))
    ours = [torch.tensor([9, 12]), torch.arange(int(offsets[-1]), dtype=dtype) % 9, offsets, torch.tensor([77])]
    damage(ours[:3], changes)
    expected = [tensor.clone() for tensor in ours]
    try:
        reference.bounds_check(*expected, mode)
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"^(indices|offsets) must"):
            fbgemm.bounds_check_indices(*ours[:3], mode, ours[3])
    else:
        fbgemm.bounds_check_indices(*ours[:3], mode, ours[3])
    assert all(map(torch.equal, ours, expected))
