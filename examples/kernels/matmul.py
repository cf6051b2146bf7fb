"""A tiled matrix product, with a schedule space for the CPU and another for a GPU."""

import torch

from hpex_hidet import script
from hpex_hidet.script import blocks, ceil_div, lanes, parallel, register_tensor, repeat, spatial, unrolled


@script.kernel(space={"rows": [6, 4, 3], "vectors": [2, 3, 4], "depth": [512, 256, 1024]})
def matmul(a, b, c, *, rows, vectors, depth):
    """Each worker owns a strip of `c`'s columns, and passes a tile of registers down it."""
    (m, k), n, w = a.shape, b.shape[1], lanes()
    assert b.shape[0] == k and c.shape == (m, n)
    for strip in parallel(ceil_div(n, vectors * w)):
        columns = [(strip * vectors + j) * w for j in range(vectors)]
        panel = register_tensor(float, [depth, vectors, w])
        for start in range(0, max(k, 1), depth):
            steps = min(depth, k - start)
            for p in range(steps):  # packed, so that the loops below find it in the cache
                for j, column in enumerate(columns):
                    panel[p, j, :w] = b[start + p, column : column + w]
            for top in range(0, m, rows):
                tile = register_tensor(float, [rows, vectors, w], fill=0.0)
                for p in range(steps):
                    for i, j in unrolled(rows, vectors):
                        tile[i, j, :w] += a[min(top + i, m - 1), start + p] * panel[p, j, :w]
                for i, j in unrolled(rows, vectors):
                    if top + i < m:
                        so_far = c[top + i, columns[j] : columns[j] + w] if start else 0.0
                        c[top + i, columns[j] : columns[j] + w] = so_far + tile[i, j, :w]


@matmul.cuda(space={"each": [4, 8, 2], "depth": [16, 32]})
def matmul(a, b, c, *, each, depth):
    """A block of 16 x 16 threads owns a square of `c`, and each thread `each` x `each` of its elements."""
    (m, k), n, side = a.shape, b.shape[1], 16 * each
    assert b.shape[0] == k and c.shape == (m, n)
    squares, owned = spatial(ceil_div(m, side), ceil_div(n, side)), repeat(each, each) * spatial(16, 16)
    for block, thread in blocks(squares.num_workers, threads=256):
        top, left = [side * index for index in squares.map(block)]
        of_a, of_b = script.shared_tensor(float, [side, depth + 1]), script.shared_tensor(float, [depth, side])
        sums = register_tensor(float, [each, each], fill=0.0)
        for start in range(0, k, depth):
            for i, p in (repeat(each, depth // 16) * spatial(16, 16)).on(thread):
                of_a[i, p] = a[top + i, start + p] if top + i < m and start + p < k else 0.0
            for p, j in (repeat(depth // 16, each) * spatial(16, 16)).on(thread):
                of_b[p, j] = b[start + p, left + j] if start + p < k and left + j < n else 0.0
            script.syncthreads()
            for p in range(depth):
                for i, j in owned.on(thread):
                    sums[i // 16, j // 16] += of_a[i, p] * of_b[p, j]
            script.syncthreads()
        for i, j in owned.on(thread):
            if top + i < m and left + j < n:
                c[top + i, left + j] = sums[i // 16, j // 16]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b, c = (torch.randn(512, 512, device=device) for _ in range(3))
    print(matmul.check(torch.matmul, a, b, c))
    print(matmul.tune(a, b, c))
