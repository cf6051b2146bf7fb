"""Which tiles a block takes, so that all blocks have about as many steps.

Tiles are dealt out in rounds, longest first, and every other round goes backwards. Causal self-attention is dealt more
evenly than that, as the lengths are known: each head is a triangle, whose tiles are 1, 2, 3 and so on units long.

Spans give tiles lengths that no block knows for the others. So blocks may work in shifts, each of which takes half of
the rounds that are left. The GPU starts a later shift's blocks wherever there is room first, and that evens them out.
"""

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import boolean, cast, i32, i64
from hidet.lang.cuda import blockIdx

from _hpex_kernels.attention.cuda.order import work_finder
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.launch import PROCESSORS
from _hpex_kernels.lib.script import larger, primitive, script, smaller

_signed_grid = primitive("signed_grid", [], i32, "(int)gridDim.x")  # Hidet takes it for signed, and would drop a cast
_BLOCK, _BLOCKS = blockIdx.x, _signed_grid()


def blocks_for(tiles: Expr, persistent: bool, shifts: int = 1) -> Expr:
    return shifts * smaller(ceil_div(tiles, shifts), PROCESSORS) if persistent else tiles


def _to_and_fro(number: Expr, seat: Expr, seats: Expr) -> Expr:
    """The rank of the tile that a seat gets in that round."""
    return cast(number, i64) * seats + if_then_else(number % 2 == 1, seats - 1 - seat, seat)


def _ranker(shifts: int) -> Function:
    def first_round(shift: Expr, rounds: Expr) -> Expr:
        """Every shift gets a round, if there are so many."""
        return larger(rounds - larger(rounds >> shift, shifts - shift), 0)

    @script
    def rank_of(number: i32, count: i64) -> i64:
        """Among `count` tiles. It is no less than that if the block has no more."""
        if shifts == 1:
            return _to_and_fro(number, _BLOCK, _BLOCKS)
        seats = _BLOCKS // shifts
        shift, rounds = _BLOCK // seats, ceil_div(cast(count, i32), seats)
        own_round = first_round(shift, rounds) + number
        if shift < shifts - 1 and own_round >= first_round(shift + 1, rounds):
            return count
        return _to_and_fro(own_round, _BLOCK % seats, seats)

    return rank_of


@script
def _find_in_pairs(head: ~i32, length: ~i32, number: i32, tiles: i32):
    """A head's tiles are lined up longest, shortest, second longest and so on, and dealt two at a time. So all shares
    are equal, and blocks that run together sweep the same heads, which stay in L2."""
    index = (number // 2 * _BLOCKS + _BLOCK) * 2 + number % 2
    head[0], place = index // tiles, index % tiles
    if head[0] % 2 == 1:  # so that two middle tiles meet, if `tiles` is odd
        place = tiles - 1 - place
    length[0] = 1 + place // 2 if place % 2 == 1 else tiles - place // 2


@script
def _rank_in_rest(number: i32, heads: i32, tiles: i32) -> i64:
    """Among the tiles of all these heads, longest first.

    With two to four for each block, no whole number of rounds comes out even. So the longest are paired off, each pair
    as long as a fair share, and the blocks that get no pair divide the short ones.
    """
    count, pairs = heads * tiles, 0
    if count > 2 * _BLOCKS and count < 4 * _BLOCKS:
        share = ceil_div(count * (tiles + 1), 2 * _BLOCKS)
        pairs = smaller(larger(heads * (2 * tiles + 1 - share) // 2, 0), _BLOCKS - 1)
    if pairs > _BLOCK:
        return _to_and_fro(number, _BLOCK, pairs) if number < 2 else cast(count, i64)
    return 2 * pairs + _to_and_fro(number, _BLOCK - pairs, _BLOCKS - pairs)


@script
def _find_in_triangles(head: ~i32, length: ~i32, number: i32, heads: i32, tiles: i32) -> boolean:
    """The first heads go in pairs, for all whole rounds but one."""
    rounds = larger(heads * tiles // (2 * _BLOCKS) - 1, 0)
    paired_heads = rounds * 2 * _BLOCKS // tiles
    whole_rounds, left = paired_heads * tiles // (2 * _BLOCKS), paired_heads * tiles % (2 * _BLOCKS)
    own_paired = 2 * whole_rounds + smaller(larger(left - 2 * _BLOCK, 0), 2)
    if number < own_paired:
        _find_in_pairs(head, length, number, tiles)
        return True
    rest = heads - paired_heads
    rank = _rank_in_rest(number - own_paired, rest, tiles)
    if rank >= rest * tiles:
        return False
    head[0], length[0] = paired_heads + cast(rank, i32) % rest, tiles - cast(rank, i32) // rest
    return True


def tile_finder(problem: Problem, persistent: bool, shifts: int = 1, sweeps_queries: bool = False) -> Function:
    """Finds the block's tile of that `number`, or says that it has no more.

    Each of the `sources`, the heads of keys, has `members` that share it, and each member has `tiles`. The rest is as
    in `work_finder`.
    """
    find_work, rank_of = work_finder(problem, sweeps_queries), _ranker(shifts if persistent else 1)

    @script
    def find_tile(
        source: ~i32,
        member: ~i32,
        tile: ~i32,
        number: i32,
        sources: i32,
        members: i32,
        tiles: i32,
        tokens: i32,
        is_square: boolean,
    ) -> boolean:
        if problem.causal and persistent and shifts == 1 and is_square:
            head, length = 0, 0
            exists = _find_in_triangles(~head, ~length, number, sources * members, tiles)
            source[0], member[0] = head // members, head % members
            tile[0] = tiles - length if sweeps_queries else length - 1
            return exists
        count = cast(sources, i64) * members * tiles
        rank = rank_of(number, count)
        if rank >= count:
            return False
        find_work(source, tile, cast(rank, i32) // members, sources, tiles, tokens)
        member[0] = cast(rank, i32) % members
        return True

    return find_tile
