"""ResNet-18 and ResNet-34 under timm's names for their weights, for saved models to run on.

Importing timm takes twice as long as importing torch, and far longer than one prediction.
"""

from collections import OrderedDict

from torch import Tensor, nn

DEPTHS = {"plain-resnet18": (2, 2, 2, 2), "plain-resnet34": (3, 4, 6, 3)}


def without_timm(architecture: str) -> str:
    """The name of the network here that equals this one of timm's; otherwise its own name."""
    own = f"plain-{architecture.partition('.')[0]}"
    return own if own in DEPTHS and ":" not in architecture else architecture


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, maps: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu()))
        return nn.functional.relu(change + self.downsample(maps))


class ResNet(nn.Sequential):
    def __init__(self, depths: tuple[int, ...]) -> None:
        parts = OrderedDict[str, nn.Module](
            conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            bn1=nn.BatchNorm2d(64),
            act1=nn.ReLU(),
            maxpool=nn.MaxPool2d(3, 2, 1),
        )
        for stage, depth in enumerate(depths):
            width = 64 << stage
            later = (_Block(width, width) for _ in range(depth - 1))
            parts[f"layer{stage + 1}"] = nn.Sequential(_Block(max(64, width // 2), width), *later)
        super().__init__(parts)
        self.pretrained_cfg = {
            "mean": (0.0,) * 3,
            "std": (1.0,) * 3,
        }  # A model holds the real ones.
        self.feature_info = [{"module": "layer4"}]

    def forward_features(self, views: Tensor) -> Tensor:
        maps: Tensor = self(views)
        return maps

    def forward_head(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))
