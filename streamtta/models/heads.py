"""The last layers of a network, and the bottleneck head that source-free methods train."""

from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.errors import InputError

BOTTLENECK_WIDTH = 256


class WeightNormLinear(nn.Module):
    """A weight-normalised layer that, unlike torch's two, survives `deepcopy` unshared."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        plain = nn.Linear(width, classes)
        self.bias = plain.bias
        self.weight_g = nn.Parameter(plain.weight.detach().norm(dim=1, keepdim=True))
        self.weight_v = plain.weight

    @property
    def weight(self) -> Tensor:
        return self.weight_g * F.normalize(self.weight_v)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class BottleneckNet(nn.Module):
    """A backbone whose last layer is the bottleneck, then BatchNorm and the classifier.

    The names of the parts are those of AdaContrast's checkpoints.
    """

    def __init__(self, backbone: nn.Module, classes: int, width: int = BOTTLENECK_WIDTH) -> None:
        super().__init__()
        if (name := last_linear_name(backbone)) is None:
            raise InputError("this architecture has no linear last layer to make a bottleneck of")
        inputs = backbone.get_parameter(f"{name}.weight").shape[1]
        backbone.set_submodule(name, nn.Linear(inputs, width))
        self.encoder = nn.Sequential(backbone, nn.BatchNorm1d(width))
        self.fc = WeightNormLinear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.encoder(images))
        return logits


def _linear_layers(network: nn.Module) -> dict[str, nn.Linear | WeightNormLinear]:
    kinds = (nn.Linear, WeightNormLinear)
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, kinds)}


def last_linear_name(network: nn.Module) -> str | None:
    return next(reversed(_linear_layers(network)), None)


def last_linear(network: nn.Module) -> nn.Linear | WeightNormLinear | None:
    return next(reversed(_linear_layers(network).values()), None)


def head_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Those of the classifier, and of the bottleneck where there is one."""
    layers: list[nn.Module | None] = [last_linear(network)]
    if isinstance(network, BottleneckNet):
        layers += [last_linear(network.encoder[0]), network.encoder[1]]
    return [parameter for layer in layers if layer for parameter in layer.parameters()]
