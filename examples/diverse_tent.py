"""This plugin changes a built-in learner. It adds SHOT's diversity term to Tent's loss."""

from streamtta import learners, register_learner


@register_learner("diverse-tent")
class DiverseTent(learners.Tent):
    class Options(learners.Tent.Options):
        diversity_weight: float = 1.0

    def loss(self, logits):
        return super().loss(logits) + self.options.diversity_weight * learners.diversity(logits)
