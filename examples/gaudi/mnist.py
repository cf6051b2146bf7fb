"""A small convolutional classifier, written for a Gaudi in lazy mode. Its "digits" are ten noisy random patterns.

hpex-hidet run examples/gaudi/mnist.py
"""

import argparse
import os

import habana_frameworks.torch.core as htcore
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def digits(count: int) -> TensorDataset:
    patterns = torch.randn(10, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (count,))
    images = nn.functional.interpolate(patterns, scale_factor=4)[labels]
    return TensorDataset(images + torch.randn_like(images), labels)


def classifier() -> nn.Module:
    features = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.25), nn.Linear(400, 10), nn.LogSoftmax(dim=1))


def train(model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer, device: torch.device) -> float:
    model.train()
    total = torch.zeros((), device=device)
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(model(images), labels)
        loss.backward()
        htcore.mark_step()
        optimizer.step()
        htcore.mark_step()
        total += loss.detach()
    return total.item() / len(loader)


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    correct = 0
    for images, labels in loader:
        # Gaudi lets a result on the card meet labels on the host.
        correct += (model(images.to("hpu")).argmax(dim=1) == labels).sum().item()
    return correct / len(loader.dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    os.environ["PT_HPU_LAZY_MODE"] = "1"
    torch.manual_seed(1)
    device = torch.device("hpu")
    loader = DataLoader(digits(640), batch_size=32, shuffle=True, pin_memory=True, pin_memory_device="hpu")
    model = classifier().to(device)
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    for epoch in range(args.epochs):
        print(f"epoch {epoch}: loss {train(model, loader, optimizer, device):.4f}")
        scheduler.step()
    print(f"accuracy {accuracy(model, DataLoader(digits(200), batch_size=100)):.3f} on {torch.hpu.get_device_name()}")


if __name__ == "__main__":
    main()
