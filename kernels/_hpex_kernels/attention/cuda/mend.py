"""The last stage of a problem with spans, which keeps a NaN or an infinity from the rows whose spans leave it out.

Tensor cores multiply whole tiles, and there a weight of 0 does not hide such a value. So this stage reads the results
once, and where a row holds a NaN, a warp works it out again from only the tokens that it depends on, one at a time.
That is slow, but calls with finite inputs never come to it, and the main loops need to know nothing of it.
"""

import math

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, u32
from hidet.lang.cuda import blockIdx

from _hpex_kernels.attention.cuda.backward.call import Call, Matrix, named, parameters
from _hpex_kernels.attention.cuda.masks import HIDDEN, pointer_to_mask
from _hpex_kernels.attention.cuda.softcap import tangent
from _hpex_kernels.attention.cuda.softmax import has_bias
from _hpex_kernels.attention.dropout import RUN_CALLS, RUN_KEYS
from _hpex_kernels.attention.maths import Parameters
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import fast_divide, fused, maximum, precise_exp
from _hpex_kernels.lib.cuda.reduce import WARP, add, lowest_bit, reduce_lanes, vote
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.philox import philox
from _hpex_kernels.lib.rows import Strides
from _hpex_kernels.lib.script import larger, script, smaller, unrolled

_THREADS = 128
_ROW_LANES = 4  # that search one row for a NaN
_ONE_ROW = 2**_ROW_LANES - 1  # their bits in a vote
_BLOCK_ROWS = _THREADS // _ROW_LANES


def _searched_row(lane: Expr) -> Expr:
    """Among the rows of all heads, the one that a lane of this warp searches."""
    return cast(blockIdx.x, i64) * _BLOCK_ROWS + (THREAD - LANE + lane) // _ROW_LANES


def _place(row: Expr, heads: Expr, tokens: Expr) -> list[Expr]:
    """A row's sequence, head and token."""
    number, heads, tokens = (cast(value, i32) for value in (row, heads, tokens))
    return [number // tokens // heads, number // tokens % heads, number % tokens]


@script
def _take_lane(lanes: ~u32) -> i32:
    """Removes the first row's lanes from a vote, and gives one of them."""
    lane = lowest_bit(lanes[0]) // _ROW_LANES * _ROW_LANES
    lanes[0] = lanes[0] ^ (lanes[0] & (u32(_ONE_ROW) << lane))
    return lane


class _Rows:
    """Rows of one width. In registers, a lane holds every 32nd channel."""

    def __init__(self, problem: Problem, width: int):
        items = 16 // ITEM_BYTES[problem.dtype] if problem.aligned else 1
        one, chunk, total = Elements(problem.dtype, 1), Elements(problem.dtype, items), reduce_lanes(add, WARP)
        self.shape = [held := ceil_div(width, WARP)]

        @script
        def has_nan(row: one.pointer) -> bool:
            """In this lane's share of the row that it searches."""
            values, found = register_tensor(f32, [items]), False
            for turn in range(ceil_div(width, items * _ROW_LANES)):
                channel = (turn * _ROW_LANES + LANE % _ROW_LANES) * items
                if channel < width:
                    chunk.load(values, row + channel)
                    for i in unrolled(items):
                        found = found or values[i] != values[i]
            return found

        @script
        def read(row: one.pointer, i: i32) -> f32:
            value = 0.0
            if i * WARP + LANE < width:
                one.load(~value, row + (i * WARP + LANE))
            return value

        @script
        def dot(left: one.pointer, right: one.pointer) -> f32:
            own = 0.0
            for i in range(held):
                own += read(left, i) * read(right, i)
            return total(own)

        @script
        def dot_with_difference(left: one.pointer, right: one.pointer, factor: f32, less: one.pointer) -> f32:
            own = 0.0
            for i in range(held):
                own += read(left, i) * (read(right, i) * factor - read(less, i))
            return total(own)

        @script
        def clear(sums: ~f32):
            for i in unrolled(held):
                sums[i] = 0.0

        @script
        def add_to(sums: ~f32, decay: f32, row: one.pointer, weight: f32):
            for i in unrolled(held):
                sums[i] = sums[i] * decay + read(row, i) * weight

        @script
        def store(row: one.pointer, sums: ~f32, factor: f32):
            for i in unrolled(held):
                value = sums[i] * factor
                if i * WARP + LANE < width:
                    one.store(row + (i * WARP + LANE), ~value)

        self.has_nan, self.dot, self.dot_with_difference = has_nan, dot, dot_with_difference
        self.clear, self.add_to, self.store = clear, add_to, store


class _Pairs:
    """What both passes need to know of one query and one key."""

    def __init__(self, problem: Problem):
        self.heads, self.values = _Rows(problem, problem.head), _Rows(problem, problem.value_head)
        self.pointer, self.mask_pointer = Elements(problem.dtype, 1).pointer, pointer_to_mask(problem)
        is_biased, is_flagged = has_bias(problem), problem.mask == "bool"
        biases = Elements(problem.mask if is_biased else "float32", 1)
        tanh, Cap = tangent(problem), Parameters(problem).Cap

        @script
        def bent(q: self.pointer, k: self.pointer, scale: f32, softcap: f32) -> f32:
            return tanh(self.heads.dot(q, k) * fast_divide(scale, softcap))

        @script
        def logit(q: self.pointer, k: self.pointer, mask: self.mask_pointer, key: i32, scale: f32, cap: Cap) -> f32:
            bias = 0.0
            if is_biased:
                biases.load(~bias, mask + key)
            if is_flagged:
                bias = 0.0 if mask[key] != 0 else HIDDEN
            if bias == HIDDEN:
                return HIDDEN
            if problem.capped:
                return fused(bent(q, k, scale, *cap), cap[0], bias)
            return fused(self.heads.dot(q, k), scale, bias)

        @script
        def dropout(seed: ~i64, sequence: i32, head: i32, query: i32, key: i32, threshold: i32, boost: f32) -> f32:
            """What multiplies the weight."""
            factor = 1.0
            if problem.dropout:
                words, bits = register_tensor(u32, [4]), u32(0)
                words[0] = key // RUN_KEYS * RUN_CALLS + key // 2 % RUN_CALLS
                words[1], words[2], words[3] = query, head, sequence
                philox(words, seed[0])
                for word in unrolled(4):
                    bits += words[word] * cast(word == key % RUN_KEYS // 8, u32)  # an index would need a stack
                factor = boost if cast(bits >> 16 * (key % 2) & 0xFFFF, i32) >= threshold else 0.0
            return factor

        self.bent, self.logit, self.dropout = bent, logit, dropout


def _is_needed(problem: Problem) -> bool:
    """A scaled problem's amaxes could not be mended, so its caller clears the padding."""
    return problem.spans and not problem.is_scaled


def forward_stages(problem: Problem) -> list[Function]:
    if not _is_needed(problem) or problem.keeps == "scores":
        return []
    pairs = _Pairs(problem)
    values, optional = pairs.values, Parameters(problem)

    @script
    def attention_mend(
        q: pairs.pointer,
        k: pairs.pointer,
        v: pairs.pointer,
        mask: pairs.mask_pointer,
        out: pairs.pointer,
        spans: ~i32,
        seed: ~i64,
        sinks: optional.Sinks,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        keys: i64,
        q_strides: Strides,
        k_strides: Strides,
        v_strides: Strides,
        mask_strides: Strides,
        out_strides: Strides,
        span_strides: Strides,
        scale: f32,
        threshold: i64,
        boost: f32,
        cap: optional.Cap,
    ):
        attrs.cuda.grid_dim = ceil_div(batch * kv_heads * group * queries, _BLOCK_ROWS)
        attrs.cuda.block_dim = _THREADS
        is_spoiled = False
        if _searched_row(LANE) < batch * kv_heads * group * queries:
            searched = _place(_searched_row(LANE), kv_heads * group, queries)
            is_spoiled = values.has_nan(Matrix(out, out_strides).at(*searched))
        lanes = vote(is_spoiled)
        while lanes != 0:
            row = _searched_row(_take_lane(~lanes))
            own = _place(row, kv_heads * group, queries)
            span, mask_row = Matrix(spans, span_strides).at(*own), Matrix(mask, mask_strides).at(*own)
            sums, top, total = register_tensor(f32, values.shape), HIDDEN, 0.0
            values.clear(sums)
            if problem.sinks:
                top = sinks[0][own[1]]
                total = 0.0 if top == HIDDEN else 1.0
            key, end = larger(span[0], 0), smaller(span[1], cast(keys, i32))
            while key < end:
                seen = [own[0], own[1] // cast(group, i32), key]
                pair = [Matrix(q, q_strides).at(*own), Matrix(k, k_strides).at(*seen)]
                logit = pairs.logit(*pair, mask_row, key, scale, *cap)
                if logit != HIDDEN:
                    raised = maximum(top, logit)
                    decay, weight = precise_exp(top - raised), precise_exp(logit - raised)
                    top, total = raised, total * decay + weight
                    weight *= pairs.dropout(seed, *own, key, threshold, boost)
                    values.add_to(sums, decay, Matrix(v, v_strides).at(*seen), weight)
                key += 1
            values.store(Matrix(out, out_strides).at(*own), sums, 0.0 if total == 0.0 else 1.0 / total)

    return [attention_mend]


def _place_of_key(call: Call, own: list[Expr], key: Expr) -> list[Expr]:
    return [own[0], own[1] // call.group, key]


def backward_stages(problem: Problem) -> list[Function]:
    if not _is_needed(problem):
        return []
    pairs, keeps_scores = _Pairs(problem), problem.keeps == "scores"
    heads, values, Arguments = pairs.heads, pairs.values, parameters(problem, pairs.pointer, pairs.mask_pointer)
    top_unit = 1.0 if has_bias(problem) else math.log(2)

    @script
    def differentiate(weight: ~f32, sequence: i32, head: i32, query: i32, key: i32, arguments: Arguments) -> f32:
        """Gives dS, and the weight after dropout."""
        call, own = named(arguments), [sequence, head, query]
        seen, statistics = _place_of_key(call, own, key), call.statistics + 2 * call.row(*own)
        logit = pairs.logit(call.q.at(*own), call.k.at(*seen), call.mask.at(*own), key, call.scale, *call.cap)
        weight[0] = 0.0
        if logit == HIDDEN:
            return 0.0
        below_top = logit - statistics[0] * top_unit
        # Beside a huge bias, one rounding that differs from forward's would overflow.
        plain = precise_exp(0.0 if below_top > 0.0 else below_top) * statistics[1]
        factor = pairs.dropout(call.seed, *own, key, call.threshold, call.boost)
        weight[0] = plain * factor
        if problem.capped:
            bent = pairs.bent(call.q.at(*own), call.k.at(*seen), call.scale, *call.cap)
            plain *= fused(-bent, bent, 1.0)
        return plain * values.dot_with_difference(call.grad.at(*own), call.v.at(*seen), factor, call.out.at(*own))

    @script
    def mend_query(row: i64, arguments: Arguments):
        call = named(arguments)
        own = _place(row, call.heads, call.queries)
        span, sums, weight = call.spans.at(*own), register_tensor(f32, heads.shape), 0.0
        heads.clear(sums)
        key, end = larger(span[0], 0), smaller(span[1], call.keys)
        while key < end:
            dscore = differentiate(~weight, *own, key, *arguments)
            if dscore != 0.0:
                heads.add_to(sums, 1.0, call.k.at(*_place_of_key(call, own, key)), dscore)
            key += 1
        heads.store(call.dq.at(*own), sums, call.scale)

    @script
    def mend_key(row: i64, arguments: Arguments):
        call = named(arguments)
        seen = _place(row, call.kv_heads, call.keys)
        dk, dv, weight = register_tensor(f32, heads.shape), register_tensor(f32, values.shape), 0.0
        heads.clear(dk)
        values.clear(dv)
        for member in range(call.group):
            for query in range(call.queries):
                own = [seen[0], seen[1] * call.group + member, query]
                span = call.spans.at(*own)
                if span[0] <= seen[2] and seen[2] < span[1]:
                    dscore = differentiate(~weight, *own, seen[2], *arguments)
                    if dscore != 0.0 or weight != 0.0:
                        heads.add_to(dk, 1.0, call.q.at(*own), dscore)
                        values.add_to(dv, 1.0, call.grad.at(*own), weight)
        heads.store(call.dk.at(*seen), dk, call.scale)
        values.store(call.dv.at(*seen), dv, 1.0)

    @script
    def clear_hidden_scores(row: i64, arguments: Arguments):
        call = named(arguments)
        span, key = call.spans.at(*_place(row, call.heads, call.queries)), LANE % _ROW_LANES
        dscores = call.dscores + row * call.keys
        while key < call.keys:
            if key < span[0] or key >= span[1]:
                dscores[key] = 0.0
            key += _ROW_LANES

    @script
    def attention_backward_mend(arguments: Arguments):
        call = named(arguments)
        sizes = call.sizes
        attrs.cuda.grid_dim = ceil_div(
            sizes.batch * sizes.kv_heads * larger(sizes.group * sizes.queries, sizes.keys), _BLOCK_ROWS
        )
        attrs.cuda.block_dim = _THREADS
        row, is_spoiled_query, is_spoiled_key = _searched_row(LANE), False, False
        if row < sizes.batch * call.heads * call.queries:
            is_spoiled_query = heads.has_nan(call.dq.at(*_place(row, call.heads, call.queries)))
            if keeps_scores:
                clear_hidden_scores(row, *arguments)
        if row < sizes.batch * call.kv_heads * call.keys:
            seen = _place(row, call.kv_heads, call.keys)
            is_spoiled_key = heads.has_nan(call.dk.at(*seen)) or values.has_nan(call.dv.at(*seen))
        lanes = vote(is_spoiled_query)
        while lanes != 0:
            query_row = _searched_row(_take_lane(~lanes))
            mend_query(query_row, *arguments)
        lanes = vote(is_spoiled_key)
        while lanes != 0:
            key_row = _searched_row(_take_lane(~lanes))
            mend_key(key_row, *arguments)

    return [attention_backward_mend]
