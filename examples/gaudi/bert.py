"""A small BERT that learns to fill in masked words, written for a Gaudi's fused kernels. The text is generated.

hpex-hidet run examples/gaudi/bert.py --optimizer lamb
"""

import argparse

import habana_frameworks.torch as ht
import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from habana_frameworks.torch.hpex.normalization import FusedClipNorm
from torch import Tensor, nn

WORDS, LENGTH, WIDTH, HEADS = 32, 16, 64, 2
PAD, MASK, NO_LABEL = WORDS, WORDS + 1, -100


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        dropout = 0.1 if self.training else 0.0
        if x.device.type == "hpu":
            with ht.hpu.sdp_kernel(enable_recompute=True):
                context = FusedSDPA.apply(query, key, value, mask, dropout)
        else:
            context = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        x = self.attention_norm(x + self.out(context.transpose(1, 2).flatten(2)))
        return self.mlp_norm(x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS + 2, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm, self.layers = nn.LayerNorm(WIDTH), nn.ModuleList([Layer(), Layer()])
        self.decoder = nn.Linear(WIDTH, WORDS + 2)
        self.decoder.weight = self.words.weight
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.words(tokens) + self.positions(torch.arange(LENGTH, device=tokens.device)))
        mask = (tokens == PAD)[:, None, None, :] * -10000.0
        for layer in self.layers:
            x = layer(x, mask)
        return self.decoder(x)


def batch(size: int) -> tuple[Tensor, Tensor]:
    """Padded sentences that repeat one word, so that a masked word can be told only by attending to the others."""
    sentences = torch.randint(WORDS, (size, 1)).expand(size, LENGTH)
    is_padding = torch.arange(LENGTH) >= torch.randint(LENGTH // 2, LENGTH + 1, (size, 1))
    is_masked = (torch.rand(size, LENGTH) < 0.25) & ~is_padding
    tokens = sentences.masked_fill(is_masked, MASK).masked_fill(is_padding, PAD)
    return tokens, sentences.masked_fill(~is_masked, NO_LABEL)


def make_optimizer(name: str, model: nn.Module) -> torch.optim.Optimizer:
    if torch.cuda.is_available():  # never on a Gaudi
        from apex.optimizers import FusedAdam as FusedAdamW
        from apex.optimizers import FusedLAMB as FusedLamb
    else:
        from habana_frameworks.torch.hpex.optimizers import FusedAdamW, FusedLamb

    groups = [
        {"params": [param for param in model.parameters() if param.ndim > 1], "weight_decay": 0.01},
        {"params": [param for param in model.parameters() if param.ndim == 1], "weight_decay": 0.0},
    ]
    return FusedLamb(groups, lr=2e-2) if name == "lamb" else FusedAdamW(groups, lr=3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizer", choices=["lamb", "adamw"], default="lamb")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--gradient-accumulation-steps", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Bert().to("hpu")
    optimizer, clipper = make_optimizer(args.optimizer, model), FusedClipNorm(model.parameters(), max_norm=1.0)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)
    for step in range(args.steps):
        total = torch.zeros((), device="hpu")
        for _ in range(args.gradient_accumulation_steps):
            tokens, labels = (tensor.to("hpu") for tensor in batch(16))
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
            (loss / args.gradient_accumulation_steps).backward()
            ht.core.mark_step()
            total += loss.detach()
        clipper.clip_norm(model.parameters())
        optimizer.step()
        warmup.step()
        optimizer.zero_grad()
        ht.core.mark_step()
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step}: loss {total.item() / args.gradient_accumulation_steps:.4f}")


if __name__ == "__main__":
    main()
