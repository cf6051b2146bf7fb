"""A small ResNet, written for a Gaudi: its data loader, bfloat16, HPU graphs and FusedSGD. The images are generated.

hpex-hidet run examples/gaudi/resnet.py --epochs 2 --checkpoint resnet.pt
hpex-hidet run examples/gaudi/resnet.py --epochs 4 --checkpoint resnet.pt  # resumes
"""

import argparse
from pathlib import Path

import habana_dataloader
import habana_frameworks.torch.core as htcore
import torch
from habana_frameworks.torch.hpex.optimizers import FusedSGD
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 8


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def resnet() -> nn.Module:
    blocks = convolution(3, 8, 3), nn.ReLU(inplace=True), Residual(8, 8, stride=1), Residual(8, 16, stride=2)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES))


def textures(count: int) -> TensorDataset:
    """Each class is a tile, repeated over the image under noise."""
    tiles, labels = torch.randn(CLASSES, 3, 2, 2), torch.randint(CLASSES, (count,))
    images = tiles.repeat(1, 1, 4, 4)[labels]
    return TensorDataset(images + 0.5 * torch.randn_like(images), labels)


def train(model: nn.Module, loader: DataLoader, optimizer: FusedSGD, device: torch.device) -> float:
    total = 0.0
    for images, labels in loader:
        images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast("hpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels.to(device, non_blocking=True))
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        htcore.mark_step()
        optimizer.step()
        htcore.mark_step()
        total += loss.item()
    return total / len(loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoint", type=Path, help="written after each epoch, and resumed from if it exists")
    args = parser.parse_args()

    # Gaudi scripts do this to keep libraries away from CUDA.
    torch.cuda.current_device = lambda: None
    torch.cuda.set_device = lambda device: None

    torch.manual_seed(0)
    device = torch.device("hpu")
    loader = habana_dataloader.HabanaDataLoader(
        textures(128), batch_size=16, shuffle=True, drop_last=True, pin_memory=True, pin_memory_device="hpu"
    )
    model = resnet().to(device, memory_format=torch.channels_last)
    htcore.hpu.ModuleCacher(max_graphs=4)(model=model, inplace=True)
    optimizer = FusedSGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for epoch in range(scheduler.last_epoch, args.epochs):
        torch.manual_seed(epoch)  # so that a resumed run shuffles as an unbroken one does
        print(f"epoch {epoch}: loss {train(model, loader, optimizer, device):.4f}")
        scheduler.step()
        if args.checkpoint:
            torch.save({name: part.state_dict() for name, part in parts.items()}, args.checkpoint)


if __name__ == "__main__":
    main()
