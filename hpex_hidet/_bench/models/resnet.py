"""ResNet-50, in which there is next to nothing for us to replace."""

from torch import Tensor, nn

_STAGES = (64, 3), (128, 4), (256, 6), (512, 3)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="linear")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = _convolution(inputs, width, 1), nn.ReLU(), _convolution(width, width, 3, stride), nn.ReLU()
        self.branch = nn.Sequential(*narrow, _convolution(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet50() -> nn.Module:
    layers, channels = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)], 64
    for stage, (width, blocks) in enumerate(_STAGES):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, stride=2 if stage and not block else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
