"""This module opens the networks of `transformers`, which is an optional dependency."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from streamtta.errors import InputError, first_few
from streamtta.models.library_preprocessing import (
    LibraryPreprocessing,
    transformers_preprocessing,
    unknown_preprocessing,
)


class TransformersClassifier(nn.Module):
    """This wrapper makes a `transformers` classifier return a plain tensor of logits.

    In checkpoints, the names of its weights therefore start with `model.`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images, return_dict=True).logits


def load_classifier(
    name: str, arguments: Mapping[str, Any], needs_head: bool = True
) -> TransformersClassifier:
    """Load a classifier from Hugging Face, or from a folder that `save_pretrained` wrote."""
    model, missing = load_model("AutoModelForImageClassification", name, arguments)
    if any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
        raise InputError(f"{name} lacks the weights {first_few(missing, 3)}")
    if missing and needs_head:
        has_text_tower = hasattr(model.config, "text_config")
        advice = "; for a zero-shot classifier, set `prompts`" if has_text_tower else ""
        raise InputError(f"{name} has no trained classifier; add one with `train`{advice}")
    return TransformersClassifier(model)


def load_model(auto_class: str, name: str, arguments: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Load a model with the named auto class. Return it, and the names of missing weights."""
    model, loading = getattr(import_transformers(), auto_class).from_pretrained(
        name,
        config=config_from_dict(load_config(name), arguments),
        trust_remote_code=False,
        output_loading_info=True,
    )
    return model, sorted(loading["missing_keys"])


def build_classifier(
    config: Mapping[str, Any], classes: int, arguments: Mapping[str, Any]
) -> TransformersClassifier:
    """Build a classifier with random weights from its configuration."""
    settings = config_from_dict(config, arguments)
    settings.num_labels, settings.dtype = classes, None
    auto_class = import_transformers().AutoModelForImageClassification
    return TransformersClassifier(auto_class.from_config(settings, trust_remote_code=False))


def upgrade_weight_names(
    network: TransformersClassifier, weights: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Rename the weights from another version of `transformers` to suit the installed version."""
    try:
        model, loading = type(network.model).from_pretrained(
            None,
            config=network.model.config,
            state_dict={name.removeprefix("model."): tensor for name, tensor in weights.items()},
            output_loading_info=True,
        )
    except RuntimeError:  # The caller reports which shapes differ.
        return weights
    all_match = not loading["missing_keys"] and not loading["unexpected_keys"]
    return TransformersClassifier(model).state_dict() if all_match else weights


def load_config(name: str) -> dict[str, Any]:
    config = import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config_to_dict(config)


def config_of(network: nn.Module) -> dict[str, Any] | None:
    """Return the configuration of a `transformers` network, or None for any other network."""
    for module in network.modules():
        if isinstance(module, TransformersClassifier):
            return config_to_dict(module.model.config)
    return None


def labels_of(network: nn.Module) -> tuple[str, ...] | None:
    """Return the names in `id2label`, if the network is a `transformers` classifier."""
    model = network.model if isinstance(network, TransformersClassifier) else network
    names = getattr(getattr(model, "config", None), "id2label", None)
    return tuple(str(names[number]) for number in sorted(names, key=int)) if names else None


def load_tokenizer(name: str) -> Any:
    if Path(name).is_dir() and not Path(name, "tokenizer_config.json").is_file():
        # The library would make an empty tokeniser, which gives all prompts the same tokens.
        raise InputError(f"{name} holds no tokeniser; call the processor's `save_pretrained` too")
    try:
        return import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ImportError:
        raise InputError("its tokeniser needs `pip install sentencepiece protobuf`") from None


def load_preprocessing(name: str) -> LibraryPreprocessing:
    """Return the preprocessing of the image processor that was saved with a model."""
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        return unknown_preprocessing(
            f"{name} holds no image processor, which the processor's `save_pretrained` writes"
        )
    auto_class = import_transformers().AutoImageProcessor
    return transformers_preprocessing(auto_class.from_pretrained(name, trust_remote_code=False))


def config_from_dict(stored: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    """Turn a stored dict into a configuration object, with `arguments` applied."""
    known = import_transformers().CONFIG_MAPPING
    if stored.get("model_type") not in known:
        raise InputError(f"transformers knows no model of type {stored.get('model_type')!r}")
    config_class = known[stored["model_type"]]
    # The round trip through JSON drops, at every depth, the keys that could name code to fetch.
    plain = json.loads(json.dumps(stored), object_hook=_without_code)
    config, unused = config_class.from_dict(plain, return_unused_kwargs=True, **arguments)
    if unused:
        raise InputError(f"{config_class.__name__} takes no argument {first_few(list(unused))}")
    return config


def config_to_dict(config: Any) -> dict[str, Any]:
    """Turn a configuration object into a dict that is safe to store."""
    return _without_code(json.loads(config.to_json_string(use_diff=False)))


def import_transformers() -> Any:
    """Import `transformers`, or say how to install it."""
    try:
        import transformers
    except ImportError:
        raise InputError("this architecture needs `pip install transformers`") from None
    return transformers


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if key != "auto_map" and not key.startswith("_") and "_implementation" not in key
    }
