"""FOA and DPCore take the right steps, and work with the ViTs of every library."""

import copy
import json
from functools import cache, partial
from pathlib import Path

import pytest
import timm
import torch
import transformers
from helpers import random_images
from learners import references_prompts
from learners.needs import VIT, save_tiny_vit, scenario_for
from torch import nn

import streamtta
from streamtta import Adapter, Batch, InputError
from streamtta.learners import DpCore, Foa
from streamtta.learners.contract import tiny_network
from streamtta.learners.foa import CmaEs
from streamtta.learners.parts.prompts import PromptedVit
from streamtta.models.classifier import Classifier
from streamtta.vision.preprocessing import Preprocessing

QUICK = {"foa": {"method": "foa", "population": 4}}
QUICK["dpcore"] = {"method": "dpcore", "new_steps": 3, "entropy_margin": 1}
SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
SMALL |= {"image_size": 16, "patch_size": 8}
TIMM = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}


@pytest.fixture
def double_precision():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def learner_and_reference(kind, **options):
    network = timm.models.VisionTransformer(4, 2, num_classes=4, embed_dim=6, depth=2, num_heads=1)
    for parameter in network.parameters():
        parameter.data += 0.5 * torch.randn_like(parameter)
    network.head.weight.data *= 6  # so that some samples are certain
    state, source = copy.deepcopy(network.state_dict()), images(24)
    learner = kind(Classifier(network, Preprocessing(), (4, 4)), kind.Options(prompts=2, **options))
    learner.study_source(Batch(part, torch.arange(8)) for part in source.split(8))
    prompts = network.blocks[0].prompts.tokens.detach().clone()
    return learner, getattr(references_prompts, kind.__name__)(state, prompts, source, **options)


def images(count, low=0, high=256):
    return torch.randint(low, high, (count, 3, 4, 4), dtype=torch.uint8)


def assert_same_answer_after_a_step(learner, reference, batch, seed):
    torch.manual_seed(seed)
    expected = reference.answer_and_learn(batch)
    torch.manual_seed(seed)
    learner.adapt(Batch(batch, torch.arange(len(batch))), cache(partial(learner.predict, batch)))
    torch.testing.assert_close(learner.predict(batch).logits, expected, atol=1e-6, rtol=0)
    return expected


@pytest.mark.usefixtures("double_precision")
def test_five_steps_of_foa():
    learner, reference = learner_and_reference(Foa, population=6)
    for step in range(5):
        assert_same_answer_after_a_step(learner, reference, images(5, high=128), step)
    assert learner.search.step_size == pytest.approx(reference.cma.sigma)


@pytest.mark.usefixtures("double_precision")
def test_dpcore_on_new_and_known_domains():
    torch.manual_seed(3)  # This seed gives a network in which two prompts can undo a shift.
    learner, reference = learner_and_reference(DpCore, new_steps=4, coreset_size=2)
    dark, bright, known = (0, 60), (200, 256), []
    for step, domain in enumerate([dark, dark, bright, dark, (0, 256), bright, dark]):
        before = learner.predict(batch := images(6, *domain)).logits
        expected = assert_same_answer_after_a_step(learner, reference, batch, step)
        known.append(reference.known)
        assert torch.allclose(before, expected) == reference.known
    assert 2 <= sum(known) <= 4  # New and known domains came, and the coreset overflowed.


def test_the_search_finds_the_bottom_of_a_narrow_valley():
    search, scales = CmaEs(4, 12, torch.device("cpu")), torch.tensor([1, 10, 100, 1000])
    for _ in range(100):
        search.tell(tried := search.ask(), (tried - 3).square() @ scales.float())
    torch.testing.assert_close(search.mean, torch.full((4,), 3.0), atol=1e-3, rtol=0)


def vit(name):
    if name == "torchvision":
        return tiny_network("vit")
    if name in ("CLIP", "Siglip"):
        text = SMALL | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
        config = getattr(transformers, f"{name}Config")(vision_config=SMALL, text_config=text)
    elif hasattr(transformers, f"{name}Config"):
        config = getattr(transformers, f"{name}Config")(**SMALL)
    else:
        return timm.create_model(name, num_classes=4, **TIMM)
    return transformers.AutoModelForImageClassification.from_config(config)


@pytest.mark.parametrize(
    "name",
    [
        *("vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "vit_base_patch16_siglip_224"),
        *("torchvision", "ViT", "Dinov2", "CLIP", "Siglip"),
    ],
)
def test_prompts_reach_the_vits_of_every_library_and_no_prompts_change_nothing(name):
    model = Classifier(vit(name), Preprocessing(), (16, 16))
    batch = torch.rand(3, 3, 16, 16)
    plain, prompted = model(batch).logits, PromptedVit(model, 2)
    torch.testing.assert_close(prompted.run(batch, prompted.prompts[:0])[0].logits, plain)
    output, layers = prompted.run(batch, prompted.prompts)
    assert [layer.shape for layer in layers] == [(3, 8)] * 2
    assert not torch.equal(output.logits, plain)
    assert torch.equal(copy.deepcopy(model)(batch).logits, output.logits)
    if name in ("vit_tiny_patch16_224", "torchvision", "ViT"):
        assert torch.equal(layers[-1], output.features)


@pytest.mark.parametrize("method", VIT)
def test_a_model_that_is_no_plain_vit_is_refused_before_any_run(scenario, method, tmp_path):
    scenario |= {"learners": ["source", method], "source_data": {"domain": "c"}}
    with pytest.raises(InputError, match=f"{method} cannot run .* no transformer blocks"):
        streamtta.run(scenario, "out")
    assert not list(tmp_path.glob("out/*/seed-*"))
    beit = timm.create_model("beit_base_patch16_224", **TIMM)
    with pytest.raises(InputError, match="cannot take further tokens"):
        Adapter(beit, method, source_data=random_images(4), resize=16)


BATCH = random_images(8) // 2


def adapted(method, library):
    """Return an adapter that has learnt, with its logits for `BATCH` from before and after."""
    model = {"checkpoint": save_tiny_vit()}
    if library == "transformers":
        vit("ViT").save_pretrained("vit")
        model = {"arch": "transformers/vit", "resize": 16, "normalize": "none"}
    adapter = Adapter(model, QUICK[method], source_data=random_images(8, 50))
    before = adapter.predict(BATCH).logits
    adapter.step(255 - BATCH)
    adapter.step(BATCH)
    after = adapter.predict(BATCH).logits
    assert not torch.allclose(after, before, atol=1e-4)
    return adapter, before, after


@pytest.mark.parametrize("method", VIT)
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_prompts_are_saved_and_reset(method, library):
    adapter, before, after = adapted(method, library)
    adapter.save("state.pt")
    loaded = Adapter.load("state.pt")
    assert torch.equal(loaded.predict(BATCH).logits, after)
    loaded.reset()
    assert torch.equal(loaded.predict(BATCH).logits, before)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_foa_exports_its_prompts_in_a_checkpoint(library):
    adapter, _, after = adapted("foa", library)
    adapter.export("frozen.pt")
    torch.testing.assert_close(Adapter("frozen.pt", "source").predict(BATCH).logits, after)


def test_foa_exports_its_prompts_in_a_torch_program():
    adapter, _, after = adapted("foa", "timm")
    adapter.export("frozen.pt2")
    torch.testing.assert_close(torch.export.load("frozen.pt2").module()(BATCH), after)


def test_dpcore_cannot_be_exported():
    adapter, _, _ = adapted("dpcore", "timm")
    with pytest.raises(InputError, match="frozen"):
        adapter.export("frozen.pt")


@pytest.mark.parametrize(("method", "passes"), [("foa", (6, 0)), ("dpcore", (4, 3))])
def test_the_cost_counts_every_pass(scenario, method, passes):
    scenario["stream"]["sequence"] = [{"domain": "a", "samples": 8}]
    streamtta.run(scenario_for(QUICK[method], scenario), "out")
    cost = json.loads(Path(f"out/{method}/seed-0/run.json").read_text())["cost"]
    assert (cost["forward"], cost["backward"]) == passes


@pytest.mark.parametrize("method", VIT)
def test_a_run_of_single_images_records_that_nothing_was_learnt(scenario, method):
    scenario["stream"]["sequence"] = [{"domain": "a", "samples": 3}]
    results = streamtta.run(scenario_for(QUICK[method], scenario) | {"batch_size": 1}, "out")
    assert results.steps()["chosen_share"].to_pylist() == [0, 0, 0]


def test_dpcore_refuses_source_images_that_the_model_is_unsure_of():
    unsure = QUICK["dpcore"] | {"entropy_margin": 1e-9}
    with pytest.raises(InputError, match=r"sure of 0 of the 8; .* raise `entropy_margin`"):
        Adapter(save_tiny_vit(), unsure, source_data=random_images(8))


def test_foa_refuses_a_head_that_it_cannot_shift():
    network = nn.Sequential(vit("deit_tiny_distilled_patch16_224"))
    with pytest.raises(InputError, match="one linear last layer"):
        Foa(Classifier(network, Preprocessing(), (16, 16)), Foa.Options())
