"""This module opens the networks of `transformers`, which is an optional dependency."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from streamtta.errors import InputError, some
from streamtta.models.processors import Published, transformers_preprocessing, unpublished


class Logits(nn.Module):
    """A `transformers` classifier that returns a tensor. Checkpoints name its parts `model.*`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images, return_dict=True).logits
        return logits


def published(name: str, arguments: Mapping[str, Any], needs_head: bool = True) -> Logits:
    model, missing = load("AutoModelForImageClassification", name, arguments)
    if any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
        raise InputError(f"{name} lacks the weights {some(missing, 3)}")
    if missing and needs_head:
        advice = "; for a zero-shot one, set `prompts`" * hasattr(model.config, "text_config")
        raise InputError(f"{name} has no trained classifier; `train` gives it one{advice}")
    return Logits(model)


def load(builder: str, name: str, arguments: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Return a model from Hugging Face or `save_pretrained`, and the weights that it lacks."""
    model, loading = getattr(library(), builder).from_pretrained(
        name,
        config=as_config(published_config(name), arguments),
        trust_remote_code=False,
        output_loading_info=True,
    )
    return model, sorted(loading["missing_keys"])


def untrained(config: Mapping[str, Any], classes: int, arguments: Mapping[str, Any]) -> Logits:
    settings = as_config(config, arguments)
    settings.num_labels, settings.dtype = classes, None
    builder = library().AutoModelForImageClassification
    return Logits(builder.from_config(settings, trust_remote_code=False))


def renamed(network: Logits, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename weights from another version of the library as this version names them."""
    try:
        model, loading = type(network.model).from_pretrained(
            None,
            config=network.model.config,
            state_dict={name.removeprefix("model."): tensor for name, tensor in weights.items()},
            output_loading_info=True,
        )
    except RuntimeError:  # the caller says which shapes differ
        return weights
    whole = not loading["missing_keys"] and not loading["unexpected_keys"]
    return Logits(model).state_dict() if whole else weights


def published_config(name: str) -> dict[str, Any]:
    return as_plain(library().AutoConfig.from_pretrained(name, trust_remote_code=False))


def config_of(network: nn.Module) -> dict[str, Any] | None:
    """Return what `untrained` needs to build a network like this one."""
    found = (as_plain(m.model.config) for m in network.modules() if isinstance(m, Logits))
    return next(found, None)


def labels_of(network: nn.Module) -> tuple[str, ...] | None:
    """Return the names in `id2label`, if the network is a `transformers` classifier."""
    model = network.model if isinstance(network, Logits) else network
    names = getattr(getattr(model, "config", None), "id2label", None)
    return tuple(str(names[number]) for number in sorted(names, key=int)) if names else None


def processor(name: str) -> Any:
    return library().AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def tokenizer(name: str) -> Any:
    if Path(name).is_dir() and not Path(name, "tokenizer_config.json").is_file():
        # The library would make an empty one, to which all prompts read alike.
        raise InputError(f"{name} holds no tokeniser; call the processor's `save_pretrained` too")
    try:
        return library().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ImportError:
        raise InputError("its tokeniser needs `pip install sentencepiece protobuf`") from None


def preprocessing(name: str) -> Published:
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        return unpublished(f"{name} holds no image processor, which its `save_pretrained` writes")
    return transformers_preprocessing(processor(name))


def as_config(stored: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    known = library().CONFIG_MAPPING
    if stored.get("model_type") not in known:
        raise InputError(f"transformers knows no model of type {stored.get('model_type')!r}")
    kind = known[stored["model_type"]]
    # Through JSON, to drop at every depth the keys that could name code to fetch.
    plain = json.loads(json.dumps(stored), object_hook=_without_code)
    config, unused = kind.from_dict(plain, return_unused_kwargs=True, **arguments)
    if unused:
        raise InputError(f"{kind.__name__} takes no argument {some(list(unused))}")
    return config


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if key != "auto_map" and not key.startswith("_") and "_implementation" not in key
    }


def as_plain(config: Any) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    return _without_code(plain)


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("this architecture needs `pip install transformers`") from None
    return transformers
