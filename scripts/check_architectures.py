"""Compare streamtta's logits and features with those of each model's own library.

    python scripts/check_architectures.py [NAME...]      random weights, offline
    python scripts/check_architectures.py --download     published weights

Each model is saved by its library, opened as a scenario would open it, and run on non-square
photos. Its head must also get gradients, and it must give the same logits after being written to a
streamtta checkpoint and read again.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn

from streamtta.models.checkpoints import write_checkpoint
from streamtta.models.config import Model
from streamtta.models.source_model import open_model

TOLERANCE = 1e-4

TIMM = """resnet10t test_efficientnet test_nfnet mobilenetv3_small_050 mobilenetv4_conv_small_050
convnext_atto regnety_002 repvgg_a0 ghostnet_050 dpn48b dla46_c hgnetv2_b0 inception_next_atto
vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 levit_128s levit_conv_128s cait_xxs24_224
pit_ti_distilled_224 swin_tiny_patch4_window7_224 xcit_nano_12_p16_224 eva02_tiny_patch14_336
tiny_vit_5m_224 efficientformerv2_s0 efficientvit_m0 repvit_m0_9 mobilevit_xxs edgenext_xx_small
poolformer_s12 pvt_v2_b0 crossvit_tiny_240 coat_lite_tiny maxvit_rmlp_pico_rw_256 fastvit_t8
gmlp_ti16_224 mambaout_femto volo_d1_224""".split()  # noqa: SIM905
# Each name maps to the layer whose input is the features.
TORCHVISION = {
    "resnet18": "fc",
    "googlenet": "fc",
    "inception_v3": "fc",
    "squeezenet1_1": "classifier.1",
    "densenet121": "classifier",
    "shufflenet_v2_x0_5": "fc",
    "mobilenet_v3_small": "classifier.3",
    "mnasnet0_5": "classifier.1",
    "efficientnet_b0": "classifier.1",
    "regnet_y_400mf": "fc",
    "convnext_tiny": "classifier.2",
    "swin_t": "head",
    "vit_b_32": "heads.head",
}
_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]}
_SLIM = {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320}
_LEVIT = {"hidden_sizes": [32, 48, 64], "depths": [1, 1, 1], "num_attention_heads": [2, 2, 2]}
# Each name maps to (model family, config, processor family, processor settings).
TRANSFORMERS: dict[str, tuple[str, dict[str, Any], str, dict[str, Any]]] = {
    "vit": ("ViT", _VIT, "ViT", {}),
    "resnet": ("ResNet", _STAGES, "ConvNext", {"size": {"shortest_edge": 224}}),
    "convnext-384": ("ConvNext", _STAGES, "ConvNext", {}),
    "convnextv2": ("ConvNextV2", _STAGES, "ConvNext", {"size": {"shortest_edge": 64}}),
    "mobilevit": ("MobileViT", {}, "MobileViT", {"size": {"shortest_edge": 287}}),
    "mobilevitv2-padded": ("MobileViTV2", {"width_multiplier": 0.25}, "MobileViT", {}),
    "levit": ("Levit", _LEVIT, "Levit", {}),
    "levit-distilled": ("Levit+WithTeacher", _LEVIT, "Levit", {}),
    "efficientnet": ("EfficientNet", _SLIM, "EfficientNet", {}),
    "efficientnet-offset": (
        "EfficientNet",
        _SLIM,
        "EfficientNet",
        {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True},
    ),
    "deit-distilled": ("DeiT+WithTeacher", _VIT, "DeiT", {}),
    "beit": ("Beit", _VIT, "Beit", {"size": {"height": 224, "width": 224}}),
    "dinov2": ("Dinov2", _VIT, "Bit", {"size": {"shortest_edge": 256}}),
    "swin": ("Swin", _SWIN, "ViT", {"size": {"height": 224, "width": 448}}),
    "swinv2": ("Swinv2", _SWIN, "ViT", {"do_normalize": False, "do_rescale": False}),
    "poolformer": ("PoolFormer", _STAGES, "PoolFormer", {}),
    "mobilenet_v2": ("MobileNetV2", {"depth_multiplier": 0.35}, "MobileNetV2", {}),
    "regnet": ("RegNet", _STAGES | {"groups_width": 8}, "ConvNext", {"size": 224}),
    "segformer": ("Segformer", {}, "Segformer", {"size": {"height": 96, "width": 96}}),
    "pvt": ("Pvt", {"depths": [1, 1, 1, 1]}, "Pvt", {}),
    "swiftformer": ("SwiftFormer", {"depths": [1, 1, 1, 1]}, "ViT", {}),
    "clip": ("CLIP", {"vision_config": _VIT, "text_config": _VIT}, "CLIP", {}),
}
RANDOM = [
    *(f"timm/{name}" for name in TIMM),
    *(f"torchvision/{name}" for name in TORCHVISION),
    *(f"transformers/{name}" for name in TRANSFORMERS),
]
PUBLISHED = [
    "timm/resnet18.a1_in1k",
    "transformers/microsoft/resnet-18",
    "transformers/google/vit-base-patch16-224",
]


@dataclass
class Reference:
    """This is a model as its own library runs it, with the settings that open it in streamtta."""

    network: nn.Module
    transform: Callable[[Image.Image], Tensor]
    heads: list[nn.Module]
    settings: dict[str, Any]


def from_timm(name: str, folder: Path | None) -> Reference:
    network = timm.create_model(name, pretrained=folder is None)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    found = network.get_classifier()
    heads = [
        [m for m in head.modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
        for outer in (found if isinstance(found, tuple | nn.ModuleList) else [found])
        for head in (outer.children() if hasattr(outer, "head_dist") else [outer])
        if list(head.parameters())
    ]
    return Reference(network, transform, heads, _save_weights(network, f"timm/{name}", folder))


def from_torchvision(name: str, folder: Path | None) -> Reference:
    inception = {"transform_input": True} if name in ("googlenet", "inception_v3") else {}
    extras = inception and {"init_weights": False, "aux_logits": name != "googlenet"}
    network = torchvision.models.get_model(name, **inception, **extras)
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    settings = _save_weights(network, f"torchvision/{name}", folder) | {"arguments": inception}
    return Reference(network, transform, [network.get_submodule(TORCHVISION[name])], settings)


def from_transformers(name: str, folder: Path | None) -> Reference:
    import transformers

    transformers.logging.disable_progress_bar()
    if folder is None:
        network = transformers.AutoModelForImageClassification.from_pretrained(name)
        settings: dict[str, Any] = {"arch": f"transformers/{name}"}
    else:
        kind, config, processor_kind, flags = TRANSFORMERS[name]
        family, _, suffix = kind.partition("+")
        builder = getattr(transformers, f"{family}ForImageClassification{suffix}")
        network = _randomize_zeros(builder(builder.config_class(num_labels=5, **config)))
        network.save_pretrained(folder)
        getattr(transformers, f"{processor_kind}ImageProcessor")(**flags).save_pretrained(folder)
        settings = {"checkpoint": folder}
    # streamtta resizes with Pillow. The processor's other backend rounds slightly differently.
    processor = transformers.AutoImageProcessor.from_pretrained(folder or name, backend="pil")
    linear = (m for m in network.modules() if isinstance(m, nn.Linear))
    heads = [layer for layer in linear if layer.out_features == network.config.num_labels]
    return Reference(
        network,
        lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0].float(),
        heads,
        settings,
    )


def _save_weights(network: nn.Module, arch: str, folder: Path | None) -> dict[str, Any]:
    if folder is None:
        return {"arch": arch}
    torch.save(_randomize_zeros(network).state_dict(), folder / "weights.pt")
    return {"arch": arch, "checkpoint": folder / "weights.pt"}


@torch.no_grad()
def _randomize_zeros(network: nn.Module) -> nn.Module:
    """Randomise the parameters that start at zero, since those would hide any difference."""
    for parameter in network.parameters():
        if not parameter.any():
            parameter.normal_(std=0.05)
    return network


def photos() -> list[Image.Image]:
    """Return a landscape and a portrait image, with odd margins and detail at every scale."""
    noise = np.random.default_rng(0).integers(256, size=(2, 333, 500, 3), dtype=np.uint8)
    blotches = Image.fromarray(noise[0, :7, :9]).resize((500, 333), Image.Resampling.BICUBIC)
    photo = Image.blend(blotches, Image.fromarray(noise[1]), 0.3)
    return [photo, photo.transpose(Image.Transpose.TRANSPOSE).crop((0, 0, 333, 427))]


def differences(arch: str, folder: Path, download: bool = False) -> dict[str, float]:
    """Return the largest differences from the library, each as a share of the largest value."""
    library, _, name = arch.partition("/")
    build = {"timm": from_timm, "torchvision": from_torchvision, "transformers": from_transformers}
    torch.manual_seed(0)
    theirs = build[library](name, None if download else folder)
    pixels, head_inputs = torch.stack(list(map(theirs.transform, photos()))), []
    for head in theirs.heads:
        head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    with torch.no_grad():
        output = theirs.network.eval()(pixels)
    seen = head_inputs[:1] if head_inputs[0] is head_inputs[-1] else head_inputs
    features = torch.cat([each.mean((2, 3)) if each.ndim == 4 else each for each in seen], 1)

    source = open_model(Model(**theirs.settings))
    resized = np.stack([source.preprocessing.resized(photo) for photo in photos()])
    images = torch.from_numpy(resized).permute(0, 3, 1, 2)
    model, given = source.classifier(resized.shape[1:3]), []
    model.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    ours = model(images)

    write_checkpoint(folder / "ours.pt", source.checkpoint(model.network))
    again = open_model(Model(checkpoint=folder / "ours.pt")).classifier(resized.shape[1:3])
    model.requires_grad_()
    for mode in "batch", "train":
        model(images, mode).logits.logsumexp(1).sum().backward()
    assert all(parameter.grad is not None for parameter in model.head_parameters())

    pairs = {
        "pixels": (given[0], pixels),
        "logits": (ours.logits, getattr(output, "logits", output)),
        "features": (ours.features, features),
        "reloaded": (again(images).logits, ours.logits),
    }
    return {key: float((a - b).abs().max() / b.abs().max()) for key, (a, b) in pairs.items()}


def main(arguments: list[str]) -> int:
    download = "--download" in arguments
    names = [name for name in arguments if name != "--download"]
    names, failures = names or (PUBLISHED if download else RANDOM), 0
    warnings.simplefilter("ignore")
    for arch in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = differences(arch, Path(folder), download)
                agrees = all(difference < TOLERANCE for difference in found.values())
                summary = "  ".join(f"{key} {difference:.0e}" for key, difference in found.items())
            except Exception as error:
                agrees, summary = False, f"{type(error).__name__}: {error}"
        failures += not agrees
        print(f"{'ok' if agrees else 'FAILED':7}{arch:48}{summary}", flush=True)
    print(f"{len(names) - failures} of {len(names)} agree with their libraries")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
