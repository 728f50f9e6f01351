"""A frozen model that answers as a learner does now."""

import copy
import io
import logging
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.adapt.statistics import BUFFERS, Statistics, fixed_statistics, measure_statistics
from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.learners.base import Learner
from streamtta.learners.parts.prompts import naming_prompts
from streamtta.models.checkpoints import write_checkpoint
from streamtta.models.classifier import Classifier
from streamtta.models.ensemble import mean_logits
from streamtta.models.source import SourceModel

log = logging.getLogger(__name__)

_CHUNK = 64


@torch.no_grad()
def export(
    learner: Learner, source: SourceModel, recent: list[Tensor], size: tuple[int, int], path: Path
) -> None:
    """`recent` are the last batches that the learner saw, and `size` is their images'."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the file to write")
    chunks = _mixed_chunks(torch.cat(recent)) if recent else []
    trial = chunks[0] if chunks else torch.randint(256, (8, 3, *size), dtype=torch.uint8)
    trial = trial.to(learner.model.device)
    statistics = measure_statistics(learner, chunks)
    if not chunks and measure_statistics(learner, [trial]):
        log.warning(f"{path} has the source's statistics, since the learner has seen no image yet")

    names = _answering_networks(learner, statistics, trial, path)
    if statistics and "model" not in names:  # the student is stored too, and should work alone
        statistics |= measure_statistics(learner, chunks, lambda x: learner.model(x, "batch"))
    frozen = {name: _frozen(learner, name, statistics) for name in {"model", *names}}
    answering = [frozen[name] for name in names]
    if path.suffix.lower() in (".pt2", ".onnx"):
        _write_graph(_Graph(answering).eval(), size, path)
    else:
        networks = [each.network for each in answering]
        write_checkpoint(path, naming_prompts(source.checkpoint(frozen["model"].network, networks)))


def _mixed_chunks(images: Tensor) -> list[Tensor]:
    """Each takes from all of the recent past, in which classes may have come in runs."""
    count = -(-len(images) // _CHUNK)
    return [images[start::count] for start in range(count)]


def _answering_networks(
    learner: Learner, statistics: Statistics, images: Tensor, path: Path
) -> list[str]:
    """The fewest of the learner's networks whose mean logits are those of its `predict`."""
    networks = {
        name: part for name, part in learner.named_modules() if isinstance(part, Classifier)
    }
    with fixed_statistics(learner, statistics):
        wanted = learner.predict(images).logits
        passes = {name: network(images, "batch").logits for name, network in networks.items()}
    if not wanted.softmax(1).isfinite().all():
        raise InputError(f"the learner's outputs are not finite, so {path} was not written")

    def answers(names: list[str]) -> Tensor:
        return mean_logits(passes[name] for name in names)

    def likeness(names: list[str]) -> float:
        """1 for logits that differ only by a temperature, and so give the same classes."""
        ours, theirs = (
            (x - x.mean(1, True)).flatten().cpu().double() for x in (answers(names), wanted)
        )
        return 1.0 if torch.equal(ours, theirs) else float(F.cosine_similarity(ours, theirs, 0))

    sizes = (*range(1, min(len(passes), 3)), len(passes))
    for names in (list(some) for size in sizes for some in combinations(passes, size)):
        if likeness(names) > 1 - 1e-9:
            return names
    best = max(([name] for name in passes), key=likeness)
    changed = (answers(best).argmax(1) != wanted.argmax(1)).float().mean()
    log.warning(
        f"no frozen model answers as this learner does: it does more than run its network, which "
        f"changes {changed:.0%} of the classes in a trial batch. {path} holds the network alone; "
        "to keep the rest, deploy a streamtta.Adapter"
    )
    return best


def _frozen(learner: Learner, name: str, statistics: Statistics) -> Classifier:
    """A copy on the CPU, with the statistics folded into its BatchNorm layers."""
    network = learner.get_submodule(name)
    assert isinstance(network, Classifier)
    network = copy.deepcopy(network).requires_grad_(False).cpu()
    network.bf16 = False
    network.to(memory_format=torch.contiguous_format)
    for path, layer in network.named_modules(prefix=name):
        for buffer, value in zip(BUFFERS, statistics.get(path, ()), strict=False):
            if getattr(layer, buffer) is not None:  # otherwise it always uses the batch's own
                layer.get_buffer(buffer).copy_(value)
    return network


class _Graph(nn.Module):
    """Resized uint8 images in, logits out. The crop and the normalisation are inside."""

    def __init__(self, networks: list[Classifier]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, images: Tensor) -> Tensor:
        return mean_logits(network(images).logits for network in self.networks)


def _write_graph(graph: _Graph, size: tuple[int, int], path: Path) -> None:
    example = (torch.zeros(2, 3, *size, dtype=torch.uint8),)
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(graph, example, dynamic_shapes=any_batch)
    if path.suffix.lower() == ".pt2":
        torch.export.save(program, buffer := io.BytesIO())
        content = buffer.getvalue()
    else:
        try:
            converted = torch.onnx.export(
                program, input_names=["images"], output_names=["logits"], verbose=False
            )
        except ImportError:
            raise InputError(
                "writing .onnx needs the extra `onnx`: pip install '.[onnx]'"
            ) from None
        assert converted is not None
        content = converted.model_proto.SerializeToString()
    with atomic_write(path) as file:
        file.write(content)
