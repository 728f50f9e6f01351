"""This module turns CLIP or SigLIP into a classifier, whose head holds the prompts' embeddings."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.cache import cached_array
from streamtta.errors import InputError, first_few
from streamtta.models import huggingface, imagenet
from streamtta.models.copies import weights_digest

log = logging.getLogger(__name__)

FAMILIES = ("clip", "siglip")
TOWERS = tuple(f"{family}_vision_model" for family in FAMILIES)
_CACHE_FORMAT = 1
_TEXTS_AT_ONCE = 64


class ZeroShot(nn.Module):
    """This network encodes an image to an embedding of unit length, and applies a fixed head."""

    def __init__(self, config: Mapping[str, Any], tower: Any, classes: int) -> None:
        super().__init__()
        self.tower_config = dict(config)
        self.vision_model = getattr(tower, "vision_model", tower)  # transformers 4 has a wrapper.
        width = config["hidden_size"]
        self.visual_projection: nn.Module = nn.Identity()
        if config["model_type"] == "clip_vision_model":
            self.visual_projection = nn.Linear(width, config["projection_dim"], bias=False)
            width = config["projection_dim"]
        self.head = _TextHead(classes, width)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.vision_model(images, return_dict=True).pooler_output
        return self.head(F.normalize(self.visual_projection(pooled)))


def build_untrained(
    config: Mapping[str, Any], classes: int, arguments: Mapping[str, Any]
) -> ZeroShot:
    """Build a network to load a checkpoint into. `config` describes the image encoder."""
    settings = huggingface.config_from_dict(config, arguments)
    settings.dtype = None
    transformers = huggingface.import_transformers()
    tower = transformers.AutoModel.from_config(settings, trust_remote_code=False)
    return ZeroShot(huggingface.config_to_dict(settings), tower, classes)


@torch.no_grad()
def load_published(
    name: str, arguments: Mapping[str, Any], prompts: Sequence[str], class_names: Sequence[str]
) -> tuple[ZeroShot, str]:
    """Load a model, and encode the prompts of these classes as its head.

    Return the network, and a digest of the weights and tokens that it was made from. A digest of
    the embeddings would not do, since their last bits differ between machines.
    """
    if (family := huggingface.load_config(name)["model_type"]) not in FAMILIES:
        raise InputError(f"`prompts` need a CLIP or SigLIP model, and {name} is a {family}")
    model, missing = huggingface.load_model("AutoModel", name, arguments)
    if missing:
        raise InputError(f"{name} lacks the weights {first_few(missing, 3)}")
    model = model.float()
    texts = [prompt.replace("{}", words) for words in _in_words(class_names) for prompt in prompts]
    tokens = _tokenize(name, model.config, texts)
    _require_distinct(class_names, tokens["input_ids"])
    made_from = repr((weights_digest(model.state_dict()), weights_digest(tokens), len(prompts)))
    digest = hashlib.sha256(made_from.encode()).hexdigest()

    def encode() -> Any:
        log.info(f"Encoding {len(texts):,} prompts")
        each = _embed_texts(model, tokens).unflatten(0, (len(class_names), len(prompts)))
        return F.normalize(each.mean(1)).numpy()

    cache_key = _CACHE_FORMAT, digest, arguments
    embeddings = torch.from_numpy(cached_array("prompts", cache_key, encode))
    config = huggingface.config_to_dict(model.config.vision_config)
    config["projection_dim"] = embeddings.shape[1]  # The stored value may be a stale default.
    network = ZeroShot(config, model.vision_model, len(class_names))
    network.visual_projection = getattr(model, "visual_projection", nn.Identity())
    network.head.weight.copy_(embeddings * model.logit_scale.exp())
    network.head.bias.fill_(float(getattr(model, "logit_bias", 0)))
    return network, digest


def _in_words(class_names: Sequence[str]) -> list[str]:
    """Return the class names as they should read in a prompt."""
    return [imagenet.word_for(name) or name.replace("_", " ") for name in class_names]


def _require_distinct(class_names: Sequence[str], ids: Tensor) -> None:
    """Raise an error if two classes get the same tokens, since they would tie on every image."""
    first: dict[tuple[int, ...], int] = {}
    clashes = []
    for number, row in enumerate(ids.reshape(len(class_names), -1).tolist()):
        earlier = first.setdefault(tuple(row), number)
        if earlier != number:
            clashes.append(f"{class_names[earlier]!r} from {class_names[number]!r}")
    if clashes:
        raise InputError(
            f"the model's tokeniser cannot tell {first_few(clashes)}; list all the classes in the "
            "model's `class_names`, in the data's order and in words that differ"
        )


def _tokenize(name: str, config: Any, texts: list[str]) -> dict[str, Tensor]:
    tokenizer = huggingface.load_tokenizer(name)
    limit = config.text_config.max_position_embeddings
    for text, ids in zip(texts, tokenizer(texts, verbose=False)["input_ids"], strict=True):
        if len(ids) > limit:  # Truncating the prompt could cut off the class's name.
            raise InputError(f"the prompt {text!r} has {len(ids)} tokens, and the limit is {limit}")
    if config.model_type == "siglip":
        # SigLIP reads the last position, so prompts must be padded as they were in training.
        return dict(tokenizer(texts, return_tensors="pt", padding="max_length", max_length=limit))
    return dict(tokenizer(texts, return_tensors="pt", padding=True))


def _embed_texts(model: Any, tokens: dict[str, Tensor]) -> Tensor:
    project = getattr(model, "text_projection", nn.Identity())
    parts = []
    for start in range(0, len(tokens["input_ids"]), _TEXTS_AT_ONCE):
        part = {key: values[start : start + _TEXTS_AT_ONCE] for key, values in tokens.items()}
        parts.append(project(model.text_model(**part, return_dict=True).pooler_output))
    return F.normalize(torch.cat(parts))


class _TextHead(nn.Module):
    """This head keeps its weights in buffers, so that no learner trains them."""

    weight: Tensor
    bias: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(classes, width))
        self.register_buffer("bias", torch.zeros(classes))

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.linear(embeddings, self.weight) + self.bias
