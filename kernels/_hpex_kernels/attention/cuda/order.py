"""The order in which blocks take their tiles."""

from hidet.ir.func import Function
from hidet.lang import i32

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES
from _hpex_kernels.lib.script import larger, script, smaller

_SECTION_BYTES = 16 << 20  # what stays in L2 together


def work_finder(problem: Problem, sweeps_queries: bool = False) -> Function:
    """Which head of keys, counted through the batch, and which of its tiles block `index` takes.

    Neighbouring blocks share the `tokens` that they sweep. Causal tiles differ in length, and a long one that starts
    late would run on alone, so there a section of several heads goes through its tiles together, longest first.
    Spans are causal more often than not.
    """
    dq_bytes = 4 * problem.head if sweeps_queries else 0
    section_tokens = _SECTION_BYTES // ((problem.head + problem.value_head) * ITEM_BYTES[problem.dtype] + dq_bytes)
    causal = problem.causal or problem.spans

    @script
    def find_work(source: ~i32, tile: ~i32, index: i32, sources: i32, tiles: i32, tokens: i32):
        if causal:
            sections = (sources - 1) // larger(section_tokens // tokens, 1) + 1
            size = (sources - 1) // sections + 1
            first, within = index // (size * tiles) * size, index % (size * tiles)
            size = smaller(size, sources - first)
            source[0] = first + within % size
            tile[0] = within // size if sweeps_queries else tiles - 1 - within // size
        else:
            source[0], tile[0] = index // tiles, index % tiles

    return find_work
