"""`steady` gains under a shift, keeps the frozen model's answers without one, and uses labels."""

import copy
from functools import cache

import pytest
import torch
from torch import nn

import streamtta
from streamtta import Batch, Feedback, InputError, bundled
from streamtta.learners import Steady
from streamtta.learners.contract import random_batch, tiny_network
from streamtta.learners.parts.image_statistics import batch_norms_in_order
from streamtta.learners.steady.members import normalise
from streamtta.learners.steady.neighbours import Clusters, find_neighbours
from streamtta.learners.steady.recent_rows import RecentRows
from streamtta.learners.steady.repeats import HASH_BITS, hash_images
from streamtta.learners.steady.styles import measure_styles
from streamtta.learners.steady.vote import measure_fit, score_by_signals
from streamtta.models.classifier import Classifier, Prediction
from streamtta.models.config import Model
from streamtta.models.source_model import open_model
from streamtta.vision.preprocessing import Preprocessing


@cache
def fashion(count):
    """Return the bundled model, and some clean images with their labels."""
    checkpoint = bundled.resolve("bundled:fashion-mnist/model.pt")
    overrides = {"stream.sequence": [{"domain": "clean", "samples": count}], "batch_size": count}
    (batch,) = streamtta.batches("fashion-continual", overrides=overrides)
    return open_model(Model(checkpoint=checkpoint)), batch.images, batch.labels


def on_fashion(count=256, **options):
    model, images, labels = fashion(count)
    return Steady(model.classifier((28, 28)), Steady.Options(**options)), images, labels


def on_tiny(norm="batch", **options):
    torch.manual_seed(0)
    model = Classifier(tiny_network(norm), Preprocessing(), (16, 16))
    return Steady(model, Steady.Options(**options))


def feed(learner, images, batch_size=64):
    """Return the learner's classes and the frozen model's. The ids count the samples."""
    votes = []
    for part in images.split(batch_size):
        votes.append(learner.predict(part))
        learner.adapt(Batch(part, learner.answered.next_arrivals(len(part))), lambda: votes[-1])
    pairs = [torch.stack([vote.logits, vote.source_logits]).argmax(2) for vote in votes]
    return torch.cat(pairs, 1)


def errors(answers, labels):
    return (answers != labels).sum(1).tolist()


def hazy(images):
    return images // 2 + 60


def test_it_finds_interleaved_domains_and_adapts_only_to_the_shifted_one():
    learner, images, labels = on_fashion()
    images = images.clone()
    images[::2] = hazy(images[::2])
    answers = feed(learner, images)
    ours, frozen = errors(answers[:, ::2], labels[::2])
    assert ours < 40 < 100 < frozen
    assert (answers[0, 1::2] != answers[1, 1::2]).sum() <= 1


def test_it_adapts_where_low_contrast_makes_the_frozen_model_sure_and_wrong():
    learner, images, labels = on_fashion(512)
    means = images.float().mean((1, 2, 3), keepdim=True)
    faint = means.lerp(images.float(), 0.2).byte()
    frozen_pass, *adapted_passes = learner.predict(faint[:128]).passes
    confidences = [each.logits.softmax(1).amax(1).mean() for each in adapted_passes]
    assert frozen_pass.logits.softmax(1).amax(1).mean() > max(confidences)
    ours, frozen = errors(feed(learner, faint)[:, 256:], labels[256:])
    assert ours < frozen - 40


def test_a_clean_image_among_shifted_neighbours_gets_the_frozen_answer():
    learner, images, _ = on_fashion(find_domains=False)
    feed(learner, hazy(images[:192]))
    assert learner.predict(hazy(images[192:200])).diagnostics["frozen_share"] < 0.01
    assert learner.predict(images[192:200]).diagnostics["frozen_share"] > 0.99


@pytest.mark.parametrize("classes", [[5], [4, 6], [0, 2, 6]])
def test_a_few_clean_classes_are_not_taken_for_a_shift(classes):
    learner, images, labels = on_fashion()
    ours, frozen = feed(learner, images[torch.isin(labels, torch.tensor(classes))], 16)
    assert torch.equal(ours, frozen)


@pytest.mark.parametrize("brightness", [0, 1], ids=["black", "stuck"])
def test_repeated_frames_count_once(brightness):
    learner, images, labels = on_fashion()
    feed(learner, brightness * images[:1].expand(128, -1, -1, -1))
    assert learner.memory.added == 1
    ours, frozen = errors(feed(learner, images[1:129]), labels[1:129])
    assert ours <= frozen


def test_the_same_frames_of_clips_are_new_at_any_batch_size():
    overrides = {"stream.sequence": [{"domain": "clean", "samples": 240, "clips": 30}]}
    batches = streamtta.batches("fashion-continual", overrides=overrides)
    frames = torch.cat([batch.images for batch in batches])
    remembered = []
    for batch_size in 5, 60:
        learner, _, _ = on_fashion()
        feed(learner, frames, batch_size)
        remembered.append(learner.memory["hashes"][learner.memory.filled])
    assert torch.equal(*remembered)
    assert 8 <= len(remembered[0]) < 40


def test_the_frames_of_a_few_clean_clips_are_too_little_evidence_of_a_shift():
    entry = {"domain": "clean", "samples": 240, "clips": 30}
    batches = streamtta.batches("fashion-continual", overrides={"stream.sequence": [entry]})
    learner, _, _ = on_fashion()
    ours, frozen = feed(learner, torch.cat([batch.images for batch in batches]))
    assert torch.equal(ours, frozen)
    assert learner.memory["worth"].sum() <= 8 + 0.1 * learner.memory.added


def test_with_two_classes_it_waits_for_labels_to_tell_a_shift_from_a_common_class():
    model, images, labels = fashion(1024)
    pullover, coat = 2, 4
    chosen = (labels == pullover) | (labels == coat)
    images, labels = hazy(images[chosen]), (labels[chosen] == coat).long()
    network = model.classifier((28, 28)).network
    classifier = Classifier(network, Preprocessing(), (28, 28), subset=(pullover, coat))
    learner = Steady(classifier, Steady.Options())
    ours, frozen = feed(learner, images[:128])
    assert torch.equal(ours, frozen)

    learner.learn_from_labels(Feedback(torch.arange(128), labels[:128]))
    ours, frozen = errors(feed(learner, images[128:]), labels[128:])
    assert ours < 0.7 * frozen


def test_a_member_is_not_preferred_for_the_scale_of_its_logits():
    learner, images, _ = on_fashion()
    vote = learner.predict(hazy(images[:64]))
    neighbours = find_neighbours(learner.memory, learner.labelled, vote.rows, find_domains=True)
    frozen, early, _ = vote.passes
    scaled = Prediction(early.logits / 2, early.features / 2)
    rows = vote.rows | measure_fit([frozen, early, scaled])
    scores = score_by_signals(neighbours, learner.memory, rows, torch.zeros(64), caution=2)
    torch.testing.assert_close(scores[:, 1], scores[:, 2])


def test_the_first_image_of_a_new_domain_gets_the_frozen_answer():
    learner, images, _ = on_fashion()
    feed(learner, hazy(images[:128]))
    vote = learner.predict(images[128:129])
    torch.testing.assert_close(vote.logits, vote.source_logits.log_softmax(1), atol=1e-3, rtol=0)


def test_it_follows_runs_of_a_class_until_they_end():
    learner, images, labels = on_fashion(416)
    order = labels[:320].argsort(stable=True)
    ours, frozen = errors(feed(learner, images[order]), labels[order])
    assert ours < 0.7 * frozen
    feed(learner, images[320:384])
    assert learner.predict(images[384:]).diagnostics["in_runs"] == 0


def test_with_equal_weights_the_full_member_is_batch_normalisation():
    learner, images = on_tiny(), random_batch(0, (16, 16)).images
    weights = nn.functional.pad(torch.full((8, 8), 1 / 8), (1024, 0))
    layers = batch_norms_in_order(learner.model)
    output, _ = normalise(learner.model, images, layers, weights, learner.memory["full_moments"])
    expected = learner.model(images, "batch").logits
    torch.testing.assert_close(output.logits, expected, atol=1e-3, rtol=0)


def test_without_batch_norm_the_adapted_member_halves_a_bias_towards_one_class():
    learner, images = on_tiny("layer"), random_batch(0, (16, 16), 128).images
    learner.model.network.head.bias[2] += 100
    frozen, adapted = (each.logits.mean(0).tolist() for each in learner.predict(images).passes)
    assert adapted[2] - adapted[0] == pytest.approx((frozen[2] - frozen[0]) / 2, rel=0.01)


@pytest.mark.parametrize(("classes_seen", "adapts"), [(200, True), (2, False)])
def test_without_batch_norm_it_adapts_only_if_the_images_cover_many_classes(classes_seen, adapts):
    torch.manual_seed(0)
    patterns = torch.randn(200, 768)
    head = nn.Linear(768, 200)
    head.weight.data, head.bias.data = patterns / 8, 1.5 * torch.randn(200)
    network = nn.Sequential(nn.Flatten(), nn.LayerNorm(768), head)
    learner = Steady(Classifier(network, Preprocessing(), (16, 16)), Steady.Options())
    labels = torch.arange(512) % classes_seen
    images = 128 + 3 * patterns[labels] + 25 * torch.randn(512, 768)
    ours, frozen = errors(feed(learner, images.clamp(0, 255).byte().view(-1, 3, 16, 16)), labels)
    assert ours < 0.9 * frozen if adapts else ours == frozen


def test_a_member_that_the_model_lacks_is_refused():
    with pytest.raises(InputError, match="can only be logits"):
        on_tiny("layer", member="early")


def test_labels_overrule_the_vote_only_for_images_of_their_style():
    learner, images, _ = on_fashion()
    _, frozen = feed(learner, hazy(images[:128]))
    before = learner.predict(hazy(images[128:160]))
    assert before.diagnostics["frozen_share"] < 0.01

    elsewhere = copy.deepcopy(learner)
    learner.learn_from_labels(Feedback(torch.arange(32), frozen[:32]))
    assert learner.predict(hazy(images[128:160])).diagnostics["frozen_share"] > 0.99

    elsewhere.answered["styles"][:32] += 5
    elsewhere.learn_from_labels(Feedback(torch.arange(32), frozen[:32]))
    assert torch.equal(elsewhere.predict(hazy(images[128:160])).logits, before.logits)


def test_labels_of_samples_that_it_never_saw_are_ignored():
    learner = on_tiny()
    learner.learn_from_labels(Feedback(torch.tensor([0, 7]), torch.tensor([1, 1])))
    assert learner.labelled.added == 0


def test_a_cluster_covers_its_own_domain_and_stops_at_the_gap():
    styles = 0.2 * torch.randn(400, 7, generator=torch.Generator().manual_seed(0))
    styles[200:, 0] += 3
    clusters = Clusters.grow(torch.cdist(styles[:1], styles), styles, torch.ones(1, 400).bool())
    own, other = clusters.contain(styles).view(2, 200).sum(1)
    assert own > 190
    assert other == 0


def test_an_image_of_one_pixel_has_a_style_and_a_hash():
    assert measure_styles(torch.zeros(1, 3, 1, 1)).isfinite().all()
    assert hash_images(torch.zeros(1, 3, 1, 1)).shape == (1, HASH_BITS)


def test_recent_rows_keep_the_end_of_a_batch_that_is_too_long():
    rows = RecentRows(3, values=torch.zeros(()))
    rows.add(values=torch.tensor([1.0]))
    assert rows.filled.tolist() == [True, False, False]
    rows.add(values=torch.tensor([2.0, 3.0, 4.0, 5.0]))
    assert (rows["values"].tolist(), rows.arrivals.tolist()) == ([4, 5, 3], [3, 4, 2])


def test_a_batch_norm_that_runs_twice_or_mixes_images_is_left_alone():
    usual, shared, on_tokens = nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.BatchNorm1d(4)
    tokens = nn.Flatten(0, 2), on_tokens, nn.Unflatten(0, (-1, 12))
    network = nn.Sequential(shared, usual, shared, *tokens, nn.Flatten(), nn.Linear(48, 2))
    assert batch_norms_in_order(Classifier(network, Preprocessing(), (4, 4))) == [usual]


def test_runs_of_two_images_are_too_short_to_follow():
    learner, images, labels = on_fashion()
    pairs = labels.argsort(stable=True).view(-1, 2)
    order = pairs[torch.randperm(128, generator=torch.Generator().manual_seed(0))].flatten()
    feed(learner, images[order[:64]])
    assert learner.predict(images[order[64:128]]).diagnostics["in_runs"] == 0


def test_a_save_from_before_the_hashes_loads_for_every_key(caplog):
    _, images, _ = on_fashion()
    adapter = streamtta.Adapter(
        "bundled:fashion-mnist/model.pt", {"method": "steady", "caution": 1}
    )
    for key in None, "door":
        adapter.step(images[:16], key=key)
    adapter.save("state.pt")
    content = torch.load("state.pt", weights_only=True)
    for state in content["state"], content["other_states"]["door"]:
        del state["learner.memory.hashes"]
        state["learner.memory.styles"] = state["learner.memory.styles"][:, :7]
    torch.save(content, "state.pt")

    loaded = streamtta.Adapter.load("state.pt")
    assert caplog.text.count("its memory starts empty") == 2
    assert (loaded.keys, loaded.learner.options.caution) == (adapter.keys, 1)
    assert len(loaded.step(images[16:32], key="door").classes) == 16


def standardise(_, inputs):
    """Divide each image by its deviation, which gives NaN for a black one."""
    return inputs[0] / inputs[0].std((1, 2, 3), keepdim=True)


class Mask(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, logits):
        return torch.cat([logits, torch.full_like(logits[:, :1], self.value)], 1)


@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_an_image_without_finite_logits_spoils_no_other_answer(norm):
    learner, images = on_tiny(norm), random_batch(0, (16, 16), 48).images
    learner.model.network.register_forward_pre_hook(standardise)
    images[3] = 0
    for part, spoilt in zip(images.split(16), ([3], [], []), strict=True):
        vote = learner.predict(part)
        learner.adapt(Batch(part, learner.answered.next_arrivals(16)), lambda vote=vote: vote)
        assert vote.logits.isnan().any(1).nonzero()[:, 0].tolist() == spoilt
    assert learner.memory.added == 47


def test_an_image_without_finite_logits_does_not_end_a_run_of_classes():
    learner, images, labels = on_fashion(416)
    images = images[labels.argsort(stable=True)]
    feed(learner, images[:192])
    learner.model.network.register_forward_pre_hook(
        lambda _, inputs: inputs[0] / inputs[0].any((1, 2, 3), keepdim=True)
    )
    images[192] = 0
    vote = learner.predict(images[192:208])
    assert vote.logits[0].isnan().all()
    assert vote.diagnostics["in_runs"] > 0.5


@pytest.mark.parametrize("value", [-torch.inf, -1e9])
@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_a_masked_class_stays_masked_and_leaves_the_members_as_they_were(norm, value):
    plain, masked = on_tiny(norm), on_tiny(norm)
    images = random_batch(0, (16, 16), 64).images
    expected = plain.predict(images)
    network = nn.Sequential(masked.model.network, Mask(value))
    model = Classifier(network, Preprocessing(), (16, 16), features="0.head")
    vote = Steady(model, Steady.Options()).predict(images)
    assert vote.logits.softmax(1)[:, -1].max() == 0
    assert vote.is_new.all()
    assert (vote.rows["classes"] == expected.rows["classes"]).float().mean() > 0.95


def test_features_that_vanish_give_no_huge_alignment():
    usual = Prediction(torch.tensor([[4.0, 0, 0]]), torch.ones(1, 16))
    vanished = Prediction(torch.tensor([[0.1, 0, 0]]), torch.zeros(1, 16))
    frozen, adapted = measure_fit([usual, vanished])["alignments"][0]
    assert adapted < 3 * frozen
