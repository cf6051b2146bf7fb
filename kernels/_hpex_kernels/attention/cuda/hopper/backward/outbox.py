"""How gradients leave. Each warp has its own outbox in shared memory, so no warp waits for another."""

from hidet.ir.func import Function
from hidet.lang import f32, i32, register_tensor, u8, u32
from hidet.lang.cuda import syncwarp

from _hpex_kernels.attention.cuda.hopper.maps import heads_copy
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.hopper.copies import add_run, await_stores, commit_stores
from _hpex_kernels.lib.cuda.hopper.products import Held, word_stager
from _hpex_kernels.lib.cuda.hopper.roles import proxy_fence
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import SharedTile, shared_at
from _hpex_kernels.lib.cuda.warp_tile import LANE, WarpTile
from _hpex_kernels.lib.script import script, unrolled

_quads = Elements("float32", 4)


@script
def _open():
    if LANE == 0:
        await_stores()
    syncwarp()


@script
def _seal():
    proxy_fence()
    syncwarp()


def fragment_storer(tile: WarpTile) -> Function:
    """Lays a warp's sums out as `GlobalSums` has them."""

    @script
    def store_fragments(target: ~f32, sums: tile.type):
        quad = register_tensor(f32, [4])
        for pair in unrolled(tile.columns // 8):
            for lower, later in unrolled(2, 2):
                quad[2 * lower + later] = sums[lower, 2 * pair + later]
            _quads.store(target + 4 * (pair * WARP + LANE), quad)

    return store_fragments


def share_sender(tile: WarpTile) -> Function:
    """The copy engine makes the atomic additions, which costs the warp a fraction of what its own would."""
    store_fragments = fragment_storer(tile)

    @script
    def send_share(target: ~f32, outbox: i32, share: tile.type):
        _open()
        store_fragments(shared_at(outbox, f32), share)
        _seal()
        if LANE == 0:
            add_run(target, outbox, 4 * tile.rows * tile.columns)
            commit_stores()

    return send_share


def row_sender(tile: WarpTile, rounded: SharedTile) -> Function:
    held, copy = Held(tile, rounded.dtype), heads_copy(rounded)
    stage = word_stager(held, rounded)

    @script
    def send_rows(tensor_map: ~u8, outbox: i32, sums: tile.type, token: i32, head: i32, sequence: i32):
        words = register_tensor(u32, held.shape)
        held.pack(words, sums)
        _open()
        stage(outbox, 0, words)
        _seal()
        if LANE == 0:
            copy.store(tensor_map, outbox, 0, token, head, sequence)
            commit_stores()

    return send_rows
