"""Trains a small DLRM-style click model on generated data, with a fused sparse path and Adagrad.

python examples/dlrm.py --steps 300
"""

import argparse
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpex_hidet.kernels import fbgemm
from hpex_hidet.optimizers import FusedAdagrad

ROWS = (20, 1000, 7, 300, 100, 500)  # how many ids each sparse feature has
MOST_IDS = (1, 8, 1, 4, 2, 6)  # in one sample
DENSE_FEATURES, WIDTH = 4, 16
SUM, WARNING = 0, 1  # FBGEMM's pooling mode and bounds check mode


class Batch(NamedTuple):
    dense: Tensor
    lengths: Tensor
    """`[features, samples]`: how many of `ids` each bag takes."""
    ids: Tensor


class Clicks:
    """Makes up a log. Each id and each dense feature has a hidden effect on the odds of a click."""

    def __init__(self) -> None:
        self.id_effects, self.dense_effects = [torch.randn(rows) for rows in ROWS], torch.randn(DENSE_FEATURES) / 2

    def draw(self, samples: int) -> tuple[Batch, Tensor]:
        dense, lengths = torch.randn(samples, DENSE_FEATURES), [torch.randint(n + 1, (samples,)) for n in MOST_IDS]
        logits, bags = dense @ self.dense_effects, []
        for effects, counts in zip(self.id_effects, lengths, strict=True):
            bags.append((torch.rand(int(counts.sum())) ** 3 * len(effects)).long())  # low ids are popular
            logits.index_add_(0, torch.repeat_interleave(counts), effects[bags[-1]])
        ids = torch.cat(bags)
        ids[torch.rand(len(ids)) < 0.001] += max(ROWS)  # real logs hold ids that no table has
        return Batch(dense, torch.stack(lengths), ids), torch.bernoulli(logits.sigmoid())


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.flatten().cumsum(0), (1, 0))


class Embeddings(nn.Module):
    """All the tables in one parameter. They lie largest first, which is not the log's order."""

    def __init__(self) -> None:
        super().__init__()
        rows, order = torch.tensor(ROWS).sort(descending=True)
        self.weights = nn.Parameter(torch.randn(sum(ROWS) * WIDTH) * 0.05)
        self.starts = [0, *itertools.accumulate((rows[:-1] * WIDTH).tolist())]
        self.columns = [table * WIDTH for table in range(len(ROWS) + 1)]
        self.rows, self.bad_ids = nn.Buffer(torch.tensor(ROWS)), nn.Buffer(torch.zeros(1, dtype=torch.int64))
        self.to_tables, self.to_features = nn.Buffer(order), nn.Buffer(order.argsort())

    def forward(self, lengths: Tensor, ids: Tensor) -> Tensor:
        features, samples = lengths.shape
        fbgemm.bounds_check_indices(self.rows, ids, offsets_of(lengths), WARNING, self.bad_ids)
        lengths, ids, _ = fbgemm.permute_2D_sparse_data(self.to_tables, lengths, ids, permuted_lengths_sum=len(ids))
        pooled = fbgemm.split_embedding_codegen_lookup_function(
            self.weights, self.starts, self.columns, features * WIDTH, ids, offsets_of(lengths), SUM
        )
        return fbgemm.split_permute_cat(pooled, self.to_features, samples, features, WIDTH)


class DLRM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        vectors = len(ROWS) + 1
        self.embeddings, self.pairs = Embeddings(), nn.Buffer(torch.triu_indices(vectors, vectors, 1))
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 32), nn.ReLU(), nn.Linear(32, WIDTH))
        self.top = nn.Sequential(nn.Linear(vectors * WIDTH + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: Batch) -> Tensor:
        joined = torch.cat([self.bottom(batch.dense), self.embeddings(batch.lengths, batch.ids)], 1)
        vectors = joined.unflatten(1, (-1, WIDTH))
        interactions = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([joined, interactions], 1))
        return logits[:, 0]


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--steps", type=positive, default=300, help="default: %(default)s")
    parser.add_argument("--batch", type=positive, default=512, help="samples in a step (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=0.05, help="default: %(default)s")
    return parser


def main() -> None:
    arguments = parser().parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    log, model = Clicks(), DLRM().to(device)
    optimizer = FusedAdagrad(model.parameters(), lr=arguments.lr)

    for step in range(1, arguments.steps + 1):
        batch, clicks = log.draw(arguments.batch)  # always new samples, so the loss is that of unseen data
        logits = model(Batch(*(tensor.to(device) for tensor in batch)))
        loss = F.binary_cross_entropy_with_logits(logits, clicks.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 20 == 0 or step == arguments.steps:
            print(f"step {step}: loss {loss.item():.4f}, {model.embeddings.bad_ids.item()} bad ids", flush=True)


if __name__ == "__main__":
    main()
