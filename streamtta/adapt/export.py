"""This module exports a frozen model that answers as a learner does now.

The export is read back and compared with the learner before it is written.
"""

import copy
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor, nn

from streamtta.adapt.rules import SMALL_BATCH, LearnerWithRules
from streamtta.adapt.saving import is_torch_file_with
from streamtta.adapt.statistics import (
    BUFFERS,
    Statistics,
    fixed_statistics,
    measure_statistics,
    networks_of,
)
from streamtta.devices import arithmetic
from streamtta.errors import InputError
from streamtta.files import PathLike, atomic_write, check_output, content_matches
from streamtta.learners.base import Learner
from streamtta.learners.parts.prompts import with_prompted_architecture
from streamtta.models.checkpoints import checkpoint_to_dict
from streamtta.models.classifier import Classifier
from streamtta.models.config import Model
from streamtta.models.ensemble import mean_logits
from streamtta.models.source_model import SourceModel, open_model

_GRAPHS = (".pt2", ".onnx")
_EXPORT_KEY = "streamtta_export"
_TOLERANCE = 1e-3
"""An export's logits may differ from the learner's by this share of an image's largest logit."""

_LogitsFunction = Callable[[Tensor], Tensor]


def check_export_path(path: Path, inputs: Iterable[PathLike]) -> None:
    """Refuse a `path` that holds anything but an earlier export, or that is one of `inputs`."""
    if path.suffix.lower() == ".safetensors":
        raise InputError(
            "a .safetensors file has no place for the architecture and the preprocessing; "
            "export to .pt, .pt2 or .onnx"
        )
    if path.suffix.lower() in _GRAPHS:  # An exported graph contains this module's name.
        check_output(path, content_matches(rb"streamtta\.adapt\.export"), inputs)
    else:
        check_output(path, is_torch_file_with(_EXPORT_KEY), inputs)


@torch.no_grad()
def export(state: LearnerWithRules, source: SourceModel, size: tuple[int, int], path: Path) -> None:
    """Write the frozen model for images of `size`, or raise `InputError` and write nothing."""
    try:
        content = _checked_content(state, source, size, path)
    except InputError as error:
        raise InputError(f"{path} was not written: {error}") from None
    with atomic_write(path) as file:
        file.write(content)


def _checked_content(
    state: LearnerWithRules, source: SourceModel, size: tuple[int, int], path: Path
) -> bytes:
    """Return the bytes of the exported file, after checking that its logits are the learner's."""
    learner = state.learner
    # The check adds noise images, since the recent ones may all be alike, or gone after a restart.
    noise = torch.randint(256, (4, 3, *size), dtype=torch.uint8).to(learner.model.device)
    images = torch.cat([*state.recent, noise])[-16:].contiguous()
    trials = images, images[:1]  # The export must suit a batch and a single image.
    state.prepare_export()
    with _in_float32(learner), fixed_statistics(learner, state.statistics):
        wanted = [learner.predict(trial).logits.cpu() for trial in trials]
        outputs = {
            name: network(images, "batch").logits.cpu()
            for name, network in networks_of(learner).items()
        }
    if not wanted[0].softmax(1).isfinite().all():
        raise InputError("the learner's outputs are not finite")
    names = _answering_networks(learner, outputs, wanted[0])
    _check_statistics(state, images)

    frozen = [_frozen_copy(learner, name, name, state.statistics) for name in names]
    graph = _Graph(frozen).eval()
    if path.suffix.lower() in _GRAPHS:
        content, answer = _as_graph(graph, size, path.suffix.lower())
    else:
        # A student is stored beside its teacher, with the teacher's statistics.
        student = (
            frozen[names.index("model")]
            if "model" in names
            else _frozen_copy(learner, "model", names[0], state.statistics)
        )
        content = _as_checkpoint(source, student, frozen)
        answer = _read_back(content, path.name, size) if source.arch else graph
    for trial, logits in zip(trials, wanted, strict=True):
        if not _difference(answer(trial.cpu()), logits) <= _TOLERANCE:
            raise InputError(
                f"the file would answer a batch of {len(trial)} differently from the learner; "
                "deploy a streamtta.Adapter"
            )
    return content


@contextmanager
def _in_float32(learner: Learner) -> Iterator[None]:
    """Make the learner compute in float32, as an export does, so that the two can be compared."""
    with ExitStack() as undo, arithmetic(learner.model.device, "fp32", False):
        for network in networks_of(learner).values():
            undo.callback(setattr, network, "bf16", network.bf16)
            network.bf16 = False
        yield


def _answering_networks(learner: Learner, outputs: dict[str, Tensor], wanted: Tensor) -> list[str]:
    """Return the fewest of the learner's networks whose mean logits are those of its `predict`."""

    def difference(names: tuple[str, ...]) -> float:
        return round(_difference(mean_logits(outputs[name] for name in names), wanted), 6)

    sizes = (*range(1, min(len(outputs), 3)), len(outputs))
    subsets = (names for size in sizes for names in combinations(outputs, size))
    best = min(subsets, key=difference)
    if not (learner.exportable and difference(best) <= _TOLERANCE):
        raise InputError(
            "no frozen model answers as this learner does, since it does more than run its "
            "network; deploy a streamtta.Adapter, or export another learner"
        )
    return list(best)


def _check_statistics(state: LearnerWithRules, images: Tensor) -> None:
    """Refuse a learner that uses batch statistics, if it has no reliable fixed statistics."""
    if state.rules.gather or not measure_statistics(state.learner, [images]):
        return
    if not state.statistics or min(state.samples, state.rules.batch_size) < SMALL_BATCH:
        problem = "it has not seen a full batch to take them from"
    elif state.statistics_are_skewed:
        problem = "its last images seem to show only a few classes, whose statistics suit no others"
    else:
        return
    raise InputError(
        f"the learner uses each batch's own statistics, and {problem}. Export after batches of "
        "mixed classes; or set `gather`, under which it answers with fixed statistics itself"
    )


def _difference(found: Tensor, wanted: Tensor) -> float:
    """Return the largest relative difference of logits, ignoring a constant added to a row."""
    found, wanted = (logits.float() - logits.mean(1, True) for logits in (found, wanted))
    shares = (found - wanted).abs().amax(1) / wanted.abs().amax(1).clamp(min=1e-2)
    return float(shares.nan_to_num(1).max())


def _frozen_copy(learner: Learner, name: str, measured: str, statistics: Statistics) -> Classifier:
    """Copy the network `name` to the CPU, with the statistics of the network `measured`."""
    network = copy.deepcopy(networks_of(learner)[name]).requires_grad_(False).cpu()
    network.bf16 = False
    network.to(memory_format=torch.contiguous_format)
    for path, layer in network.named_modules(prefix=measured):
        for buffer, value in zip(BUFFERS, statistics.get(path, ()), strict=False):
            if getattr(layer, buffer, None) is not None:
                layer.get_buffer(buffer).copy_(value)
    return network


def _as_checkpoint(source: SourceModel, student: Classifier, answering: list[Classifier]) -> bytes:
    checkpoint = source.checkpoint(student.network, [each.network for each in answering])
    content = {_EXPORT_KEY: True} | checkpoint_to_dict(with_prompted_architecture(checkpoint))
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def _read_back(content: bytes, name: str, size: tuple[int, int]) -> _LogitsFunction:
    """Load the exported checkpoint as a user would, and return a function that gives its logits."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content)
        try:
            return _Graph([open_model(Model(checkpoint=path)).classifier(size)])
        except InputError as error:
            problem = str(error).replace(str(path), name)
            raise InputError(f"it would not load ({problem}); try a .pt2 file") from None


class _Graph(nn.Module):
    """This network crops and normalises resized uint8 images, and returns their logits."""

    def __init__(self, networks: list[Classifier]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, images: Tensor) -> Tensor:
        return mean_logits(network(images).logits for network in self.networks)


def _as_graph(graph: _Graph, size: tuple[int, int], suffix: str) -> tuple[bytes, _LogitsFunction]:
    """Return the bytes of a .pt2 or .onnx file, and a function that runs the graph in them."""
    example = (torch.zeros(2, 3, *size, dtype=torch.uint8),)
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(graph, example, dynamic_shapes=any_batch)
    if suffix == ".pt2":
        buffer = io.BytesIO()
        torch.export.save(program, buffer)
        return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()
    try:
        import onnxruntime  # type: ignore[import-untyped]

        converted = torch.onnx.export(
            program, input_names=["images"], output_names=["logits"], verbose=False
        )
    except ImportError:
        raise InputError("writing .onnx needs the extra `onnx`: pip install '.[onnx]'") from None
    assert converted is not None
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(["logits"], {"images": x.numpy()})[0])
