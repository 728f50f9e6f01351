"""This module gives each method's behaviour a version, and upgrades the options of methods.

Raise a method's version whenever the same scenario would give different results, even through
a new default. A plugin that inherits a built-in method's options has that method's version.
"""

from collections.abc import Collection
from typing import Any

# Each comment starts with a version number, and says what changed in that version.
METHOD_VERSIONS: dict[str, int] = {
    "aad": 2,  # 2 counts the steps of the learning-rate schedule from 1.
    "adacontrast": 2,  # 2 has the authors' strong view.
    "cng-sfda": 2,  # 2 has the authors' strong view, and rebuilds its bank before each epoch.
    "deyo": 2,  # 2 has the authors' learning rate on a ViT.
    "eata": 2,  # 2 has the published settings for the number of classes.
    "rmt": 2,  # 2 averages the logits of its two networks, where 1 summed them.
    "roid": 2,  # 2 keeps the scale of the logits in its prior correction.
    # 2 finds the top layers in the networks of torchvision and `transformers`. 3 scales the
    # recovery loss by the number of classes, and has the authors' learning rate on a ViT.
    "sar": 3,
    "shot": 2,  # 2 counts the steps of the learning-rate schedule from 1.
    # 2 uses the statistics of images of the same style, and trains nothing. 3 measures the shift.
    "steady": 3,
    "ucon-sfda": 2,  # 2 has the authors' strong view, counts steps from 1, and seeds candidates.
}
"""A method that is absent has version 1."""

# A plugin is taken to inherit from the first method here whose listed options it has.
_IDENTIFYING_OPTIONS = {
    "cng-sfda": {"clean_temperature", "mixup_weighting", "strong_view"},
    "adacontrast": {"warmup", "teacher_momentum", "strong_view", "statistics"},
    "ucon-sfda": {"uncertain_ratio", "dispersion_decay", "strong_view"},
    "aad": {"dispersion_decay", "horizon", "lr_decay", "head_lr_factor"},
    "shot": {"pseudo_label_weight", "lr_decay", "head_lr_factor", "flip"},
    "sar": {"recovery_loss", "radius", "frozen_layers", "head_lr_factor"},
    "deyo": {"plpd_threshold", "weight_margin", "frozen_layers", "head_lr_factor"},
    "eata": {"similarity_margin", "fisher_weight", "head_lr_factor"},
    "steady": {"caution", "find_domains", "follow_runs"},
    "cmf": {"process_noise", "prior_correction", "class_momentum"},
    "roid": {"source_momentum", "prior_correction", "class_momentum"},
    "rmt": {"teacher_momentum", "contrast_weight", "temperature", "head_lr_factor", "flip"},
}
_DELETED_OPTIONS = {
    "aad": {"first_step"},
    "cng-sfda": {"refresh"},
    "shot": {"first_step"},
    "steady": {
        "bank_size", "flip", "head_lr_factor", "lr", "momentum", "nesterov", "optimizer",
        "update_every", "weight_decay",
    },
    "ucon-sfda": {"first_step", "seed_candidates"},
}  # fmt: skip
_WITH_STRONG_VIEW = ("adacontrast", "cng-sfda", "ucon-sfda")

# Both releases had these defaults, each of which is `auto` today.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "deyo": {"lr": 2.5e-4},
    "eata": {"similarity_margin": 0.1, "fisher_weight": 2000},
    "sar": {"lr": 2.5e-4, "recovery_loss": 0.2},
}
# The first release lacked these options, and behaved as these values do.
_LATER_OPTIONS: dict[str, dict[str, Any]] = {
    "aad": {"dispersion_weight": 1},
    "rmt": {
        "projection_width": None,
        "replay_weight": 1,
        "replay_size": 10_000,
        "warmup_samples": 50_000,
    },
    "tent": {"steps": 1},
    "ucon-sfda": {"dispersion_weight": 1},
}


def upgrade_options(method: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return stored options under today's names and values, without the deleted ones."""
    built_in = built_in_method(method, options)
    deleted = _DELETED_OPTIONS.get(built_in, ())
    options = {name: value for name, value in options.items() if name not in deleted}
    if built_in in _WITH_STRONG_VIEW and options.get("strong_view") == "full":
        options["strong_view"] = "authors"
    return options


def released_options(record: dict[str, Any]) -> dict[str, Any]:
    """Return a format-1 run's upgraded options, including the options that its release lacked."""
    method, options = record["settings"]["method"], record["settings"]["options"]
    lacking = _LATER_OPTIONS.get(built_in_method(method, options), {})
    return lacking | upgrade_options(method, options)


def released_defaults(record: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults of a format-1 run's options, or at least those that have changed."""
    method, options = record["settings"]["method"], record["settings"]["options"]
    if defaults := record.get("defaults"):
        return upgrade_options(method, defaults)
    return dict(_FORMER_DEFAULTS.get(built_in_method(method, options), {}))


def released_version(record: dict[str, Any]) -> int:
    """Return the version of the behaviour that a format-1 run had.

    The run gets today's version if its record proves that no later change affects its results.
    """
    settings = record["settings"]
    method = built_in_method(settings["method"], settings["options"])
    if method == "steady" or (method == "sar" and _trained_top_layers(record)):
        return 1
    current = METHOD_VERSIONS.get(method, 1)
    return current - 1 if _differs_from_today(method, record) else current


def built_in_method(method: str, option_names: Collection[str]) -> str:
    """Return the built-in method whose options these are, or else `method` itself."""
    if method in METHOD_VERSIONS:
        return method
    if {"caution", "bank_size", "update_every"} <= set(option_names):  # These are of version 1.
        return "steady"
    for name, identifying in _IDENTIFYING_OPTIONS.items():
        if identifying <= set(option_names):
            return name
    return method


def _differs_from_today(method: str, record: dict[str, Any]) -> bool:
    """Return whether the method's latest change would have changed this run's results."""
    settings = record["settings"]
    options, offline = settings["options"], bool(settings.get("epochs"))
    full_view = options.get("strong_view") == "full"
    from_zero = not options.get("first_step")
    rescaled = _had_correction(record, "confidence as a probability")
    match method:
        case "adacontrast":
            return full_view
        case "cng-sfda":
            return full_view or (offline and options.get("refresh") != "epoch")
        case "aad":
            return from_zero and options["lr_decay"] > 0
        case "shot":
            return offline and from_zero and options["lr_decay"] > 0
        case "ucon-sfda":
            decays = options["lr_decay"] > 0 or options["dispersion_decay"] > 0
            unseeded = offline and not options.get("seed_candidates")
            return full_view or (from_zero and decays) or unseeded
        case "roid":
            return options["prior_correction"] and not rescaled
        case "rmt":
            return not rescaled
    former = _FORMER_DEFAULTS.get(method, {})
    return any(
        options[name] == value and not _auto_gives_former_default(name, record)
        for name, value in former.items()
    )


def _auto_gives_former_default(option: str, record: dict[str, Any]) -> bool:
    """Return whether the record proves that `auto` is the former default for this run's model."""
    model = record["settings"]["model"]
    subset = model.get("subset")
    classes = len(subset if isinstance(subset, list) else record.get("class_names") or ())
    match option:
        case "lr":
            return any(name in (model["arch"] or "") for name in ("resnet", "resnext", "wrn"))
        case "recovery_loss":
            return classes == 1000
        case "similarity_margin":
            return 100 <= classes <= 126
        case _:  # `fisher_weight` has no effect without source data.
            return classes >= 126 or not record["settings"]["source_data"]


def _had_correction(record: dict[str, Any], phrase: str) -> bool:
    """Return whether the release that made a run had corrected the fault that `phrase` names.

    Release 8e4625a listed its corrections only for built-in methods. A plugin's record from that
    release is recognised by its `defaults`, which d952483 did not write.
    """
    if "code" in record["hashes"]:  # Only a plugin's record has that hash.
        return bool(record.get("defaults"))
    return phrase in record.get("corrections", ())


def _trained_top_layers(record: dict[str, Any]) -> bool:
    """Return whether SAR may have trained its `frozen_layers`, since they lacked timm's names."""
    if _had_correction(record, "the top layers that sar freezes"):
        return False
    if not record["settings"]["options"]["frozen_layers"]:
        return False
    arch: str | None = record["settings"]["model"]["arch"]
    if arch is None:  # The model was an `nn.Module`, whose library is unknown.
        return not record.get("defaults")
    return arch.startswith(("transformers/", "torchvision/vit", "vit_"))
