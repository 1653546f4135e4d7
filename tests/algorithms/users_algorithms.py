"""Algorithms as a user would write them, with each hook that the manual describes."""

import torch
from torch import nn

import domainbed_daerm as daerm


@daerm.register_algorithm
class Narrow(daerm.ERM):
    """A narrow backbone for vectors, and dropout in the head."""

    def make_backbone(self, settings):
        backbone = nn.Sequential(nn.Linear(self.input_shape[0], 16), nn.Tanh())
        backbone.n_outputs = 16
        return backbone

    def make_head(self, width):
        return nn.Sequential(nn.Dropout(0.2), nn.Linear(width, self.num_classes))


@daerm.register_algorithm
class Adversarial(daerm.ERM):
    """A discriminator learns to name each row's domain, and the features learn to defeat it."""

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.discriminator = nn.Linear(self.network.featurizer.n_outputs, num_domains)
        self.discriminator_optimizer = torch.optim.Adam(self.discriminator.parameters(), 1e-3)

    def extra_losses(self, outputs):
        features = torch.cat(outputs.features)
        domains = torch.cat([outputs.labels.new_full((len(rows),), i) for i, rows in enumerate(outputs.features)])
        self.discriminator_optimizer.zero_grad()
        nn.functional.cross_entropy(self.discriminator(features.detach()), domains).backward()
        self.discriminator_optimizer.step()
        return {"adversary": (-0.1, nn.functional.cross_entropy(self.discriminator(features), domains))}


@daerm.register_algorithm
class EvenClasses(daerm.ERM):
    """Shifts the logits so that the classes are about equally likely in each domain."""

    def adapt(self, unlabelled):
        predict = super().adapt(unlabelled)
        class_mix = torch.cat([predict(x) for x in unlabelled]).softmax(1).mean(0)
        return lambda x: predict(x) - class_mix.log()
