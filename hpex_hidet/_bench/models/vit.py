"""A vision transformer, from torch's modules and `einsum`."""

import torch
from torch import Tensor, nn


class Mixer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.to_qkv, self.to_out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, patches, width = x.shape
        q, k, v = self.to_qkv(x).reshape(batch, patches, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        weights = torch.einsum("bhid,bhjd->bhij", q * self.scale, k).softmax(dim=-1)
        mixed = torch.einsum("bhij,bhjd->bhid", weights, v)
        return self.to_out(mixed.permute(0, 2, 1, 3).reshape(batch, patches, width))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x


def encoder_layer(width: int, heads: int) -> nn.Module:
    return nn.Sequential(
        Residual(nn.LayerNorm(width), Mixer(width, heads)),
        Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)),
    )


class ViT(nn.Module):
    def __init__(
        self,
        *,
        image: int = 224,
        patch: int = 16,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        classes: int = 1000,
    ) -> None:
        super().__init__()
        self.to_patches = nn.Conv2d(3, width, patch, stride=patch)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (image // patch) ** 2 + 1, width))
        self.encoder = nn.Sequential(*(encoder_layer(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.to_patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.criterion(self.head(self.encoder(x)[:, 0]), labels)
