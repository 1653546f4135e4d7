"""The paper's baselines: empirical risk minimisation on the pooled training domains, alone and with either penalty."""

from collections.abc import Callable

from torch import Tensor, nn

from ..algorithm.base import Algorithm
from ..algorithm.first_phase import Driver
from ..algorithm.predicting import Classifier, DomainCode, NetworkParts, Predictor, usual_head
from ..algorithm.steps import ExtraLosses, Losses, Outputs, cross_entropy
from ..core.errors import warn
from ..data.feed import Batch, Support
from ..networks.choice import make_backbone
from ..settings.declared import Settings
from .penalties import coral, mmd_penalty

# Past either of these, the penalty is most of a step's time.
_MANY_ROWS = 4096
_MANY_DOMAINS = 100


class ERM(Algorithm):
    """Cross-entropy on the pooled training domains."""

    baseline = "ERM"

    def make_network(self) -> Classifier:
        """A backbone and a head."""
        backbone = self.make_backbone(self.settings)
        return Classifier(NetworkParts(backbone, self.make_head, self.settings, self.num_domains))

    def make_backbone(self, settings: Settings) -> nn.Module:
        """A new network from inputs to features. An adaptive algorithm also calls this for its embedding Φ.

        Parameters
        ----------
        settings : Settings
            The job's settings, as attributes.

        Returns
        -------
        torch.nn.Module
            Its attribute `n_outputs` is the number of features.
        """
        return self.usual_backbone(settings)

    def usual_backbone(self, settings: Settings) -> nn.Module:
        """The backbone that the driver gives its baselines. The plugin puts DomainBed's here."""
        return make_backbone(self.input_shape, settings)

    def make_head(self, width: int) -> nn.Module:
        """A new network from features to the logits of `self.num_classes` classes.

        Parameters
        ----------
        width : int
            The number of features.
        """
        return usual_head(width, self.num_classes, self.settings)

    def step(self, batch: Batch) -> Losses:
        """See `Algorithm.step`."""
        features, logits = self.stepper.forward(batch.x)
        return self.descend(Outputs(batch, features, logits))

    def descend(self, outputs: Outputs) -> Losses:
        """One gradient step on the cross-entropy of these outputs, plus any extra losses."""
        step = self.status.steps
        losses = Losses(step, cross_entropy(outputs, self.settings.label_smoothing), self.extra_losses(outputs))
        self.stepper.backward(losses.total)
        if self.driver is None or self.driver.waits_each_step:
            losses.read()
        self.stepper.descend(step)
        self.status.steps += 1
        return losses

    def extra_losses(self, outputs: Outputs) -> ExtraLosses:
        """The terms to minimise beside the cross-entropy.

        Parameters
        ----------
        outputs : Outputs
            `outputs.logits` and `outputs.labels` have all rows of the step. `outputs.features` has a tensor for each
            of its domains.

        Returns
        -------
        dict
            `{name: (weight, value)}`. The records hold each value under its name.
        """
        return {}

    def adapt(self, unlabelled: Support) -> Callable[[Tensor], Tensor]:
        """See `Algorithm.adapt`."""
        return self.condition(unlabelled)

    def condition(self, unlabelled: Support) -> Predictor:
        """The network as it predicts for the domain of `unlabelled`. ERM has the same one for all."""
        return self.unadapted()

    def unadapted(self) -> Predictor:
        """What the same weights predict for a domain that they have seen nothing of."""
        return self.predictor(DomainCode())

    def predictor(self, code: DomainCode) -> Predictor:
        """The predictor for the domain with this code."""
        return Predictor.of(self.network, self.settings, code)


class MMD(ERM):
    """ERM plus γ times the mean squared MMD between pairs of domains' features (Li et al., 2018)."""

    baseline = "MMD"

    def prepare(self, driver: Driver) -> None:
        """Warn of a slow job before it begins."""
        domains = min(self.settings.domains_per_step or self.num_domains, self.num_domains)
        rows = domains * self.settings.batch_size
        if rows > _MANY_ROWS or domains >= _MANY_DOMAINS:
            warn(
                f"The MMD penalty compares all pairs of a step's {rows} inputs from {domains} domains, so its time "
                "grows with their square. Lower batch_size, or in `daerm train` set domains_per_step, say to 16."
            )
        super().prepare(driver)

    def extra_losses(self, outputs: Outputs) -> ExtraLosses:
        """See `ERM.extra_losses`."""
        losses = super().extra_losses(outputs)
        return losses | {"penalty": (self.settings.mmd_gamma, mmd_penalty(outputs.features))}


class CORAL(ERM):
    """ERM plus γ times the mean squared gap between pairs of domains' feature means and covariances."""

    baseline = "CORAL"

    def extra_losses(self, outputs: Outputs) -> ExtraLosses:
        """See `ERM.extra_losses`."""
        losses = super().extra_losses(outputs)
        return losses | {"penalty": (self.settings.mmd_gamma, coral(outputs.features))}
