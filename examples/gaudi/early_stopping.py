"""Trains until the validation loss stops falling, keeps the best weights on the host, and goes back to them.

hpex-hidet run examples/gaudi/early_stopping.py
"""

import math

import habana_frameworks.torch.core as htcore
import torch
from habana_frameworks.torch.hpex.optimizers import FusedAdamW
from torch import Tensor, nn

PATIENCE, MOST_EPOCHS = 10, 500

Data = tuple[Tensor, Tensor]


def noisy_wave(count: int) -> Data:
    inputs = torch.randn(count, 4)
    targets = inputs.sum(dim=1, keepdim=True).sin() + 0.3 * torch.randn(count, 1)
    return inputs.to("hpu"), targets.to("hpu")


def loss_on(model: nn.Module, data: Data) -> Tensor:
    inputs, targets = data
    return nn.functional.mse_loss(model(inputs), targets)


def main() -> None:
    torch.manual_seed(0)
    training, validation = noisy_wave(64), noisy_wave(512)  # so few points that the model soon learns their noise
    model = nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1)).to("hpu")
    optimizer = FusedAdamW(model.parameters(), lr=1e-2)

    best_loss, best_epoch, best_weights = math.inf, 0, {}
    for epoch in range(MOST_EPOCHS):
        for _ in range(4):
            optimizer.zero_grad()
            loss_on(model, training).backward()
            optimizer.step()
            htcore.mark_step()
        if (loss := loss_on(model, validation).item()) < best_loss:
            best_loss, best_epoch = loss, epoch
            best_weights = {name: value.cpu() for name, value in model.state_dict().items()}
        elif epoch - best_epoch >= PATIENCE:
            break

    print(f"stopped at epoch {epoch}: loss {loss:.6f}")
    print(f"best at epoch {best_epoch}: loss {best_loss:.6f}")
    model.load_state_dict(best_weights)
    print(f"restored: loss {loss_on(model, validation).item():.6f}")


if __name__ == "__main__":
    main()
