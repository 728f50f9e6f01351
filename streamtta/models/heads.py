"""This module builds the bottleneck head that source-free methods train."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.errors import InputError
from streamtta.models.trial import Trial, made_up_images, scores_of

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
    """A backbone whose own head becomes the bottleneck, then BatchNorm and the classifier.

    `heads` names that head's layers; left out, they are found by running the backbone. The names
    of the parts are those of AdaContrast's checkpoints.
    """

    def __init__(
        self,
        backbone: nn.Module,
        classes: int,
        width: int = BOTTLENECK_WIDTH,
        heads: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.heads = tuple(heads or _heads_at_any_size(backbone))
        for name in self.heads:
            replace_head(backbone, name, width, add_bias=True)
        self.encoder = nn.Sequential(backbone, nn.BatchNorm1d(width))
        self.fc = WeightNormLinear(width, classes)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        backbone, norm = self.encoder
        logits: Tensor = self.fc(norm(scores_of(backbone(images), images.shape[0])))
        return logits

    def bottleneck(self) -> nn.Module:
        backbone, norm = self.encoder
        return nn.ModuleList([*map(backbone.get_submodule, self.heads), norm])


def head_names(trial: Trial) -> list[str]:
    """Return the names of the layers that `replace_head` must replace."""
    names = {layer: name for name, layer in trial.network.named_modules()}
    layers = [call.layer for call in trial.heads()]
    if not layers or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers):
        raise InputError(
            "this architecture has no linear head to replace; train it from scratch, with "
            "--head plain"
        )
    return [names[layer] for layer in layers]


def _heads_at_any_size(network: nn.Module) -> list[str]:
    if type(network) is nn.Sequential and isinstance(network[-1], nn.Linear):
        return [*network._modules][-1:]  # these run in their order
    return head_names(Trial(network.eval(), made_up_images(3, (224, 224))))


def replace_head(network: nn.Module, name: str, outputs: int, add_bias: bool = False) -> None:
    """Replace a layer by an untrained one of the same kind, with this many outputs."""
    old = network.get_submodule(name)
    bias = add_bias or old.bias is not None
    inputs = network.get_parameter(f"{name}.weight").shape[1]
    network.set_submodule(
        name,
        nn.Conv2d(inputs, outputs, old.kernel_size, padding=old.padding, bias=bias)  # type: ignore[arg-type]
        if isinstance(old, nn.Conv2d)
        else nn.Linear(inputs, outputs, bias),
    )
