"""These helpers give each learner the model and the source data that it needs."""

from pathlib import Path

import torch

import streamtta
from streamtta.learners.registry import learner_class, methods
from streamtta.models import architectures
from streamtta.models.checkpoints import Checkpoint, write_checkpoint
from streamtta.seeding import derive_seed
from streamtta.vision.preprocessing import Preprocessing

BUILT_IN = {name: kind for name, kind in methods().items() if "streamtta." in kind.__module__}
VIT = ("foa", "dpcore")
NETWORKS = dict.fromkeys(VIT, "vit") | {"tda": "zero-shot"}
"""These learners cannot use the default tiny network. Each value is the `norm` that one needs."""


def save_tiny_vit(path="vit.pt"):
    arch = "timm/vit_tiny_patch16_224"
    arguments = {"img_size": 12, "patch_size": 6, "embed_dim": 8, "depth": 2, "num_heads": 2}
    network, _ = architectures.build_untrained(arch, 4, arguments)
    torch.nn.init.normal_(network.head.weight)
    checkpoint = Checkpoint(network.state_dict(), arch, Preprocessing(resize=12), None, arguments)
    write_checkpoint(Path(path), checkpoint)
    return str(Path(path).absolute())


def save_tiny_zero_shot(path="zero-shot.pt"):
    config = {"model_type": "clip_vision_model", "image_size": 12, "patch_size": 6}
    config |= dict.fromkeys(("hidden_size", "intermediate_size", "projection_dim"), 8)
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    network, _ = architectures.build_untrained("transformers/zero-shot", 4, None, config)
    torch.nn.init.normal_(network.head.weight, std=3)
    weights, sizing = network.state_dict(), Preprocessing(resize=12)
    write_checkpoint(
        Path(path), Checkpoint(weights, "transformers/zero-shot", sizing, config=config)
    )
    return str(Path(path).absolute())


def scenario_for(learner, scenario):
    scenario = scenario | {"learners": [learner]}
    if learner["method"] in VIT:
        scenario["model"] = {"checkpoint": save_tiny_vit()}
    if learner["method"] == "tda":
        scenario["model"] = {"checkpoint": save_tiny_zero_shot()}
    if learner.get("source_data") or learner_class(learner["method"]).needs_source_data:
        scenario["source_data"] = {"domain": "c", "samples": 16}
    return scenario


def source_data_of(scenario, seed):
    """Return the batches that a run of this seed studies."""
    if declared := scenario.get("source_data"):
        overrides = {"stream.sequence": [declared]}
        return streamtta.batches(
            scenario, seed=derive_seed(seed, "source data"), overrides=overrides
        )
    return None
