"""The paper's control: what DA-ERM gains without its prototype."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...data.feeding.plans import Batch
from ...data.feeding.support import Support
from ...settings.declared import Settings
from ..ablations import Variant
from ..encoder import DomainCode, DomainEncoder, Encoder, Task
from .daerm import DAERM
from .erm import ERM
from .registry import register_algorithm


@register_algorithm
class DAControl(DAERM):
    """DAERM's network, training and random draws, with no prototype. DAERM's gain over this is the prototype's.

    With the same seed, it starts from DAERM's weights and gets DAERM's batches. It has no first phase.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DAControl
    >>> algorithm = DAControl((4,), num_classes=2, num_domains=2, hparams={})
    >>> x = torch.randn(50, 4)
    >>> torch.allclose(algorithm.eval().predict(x)[:1], algorithm.predict(x[:1]), atol=1e-6)
    True
    """

    defaults = {"proto_steps": 0}

    # Called by hand, it has no first phase to make up for.
    update = ERM.update
    adapted_to_batch = ERM.adapted_to_batch

    def variant(self) -> Variant:
        """Whatever `proto_source` says, since one --hparams goes to every algorithm of a sweep."""
        return Variant(BlankEncoder)

    @property
    def reads_support(self) -> bool:
        """See `ERM.reads_support`."""
        return self.calibrator is not None or self.overrides("condition")


class BlankEncoder(Encoder):
    """Gives every domain a prototype of zeros, as wide as DAERM's."""

    blank: Tensor

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        super().__init__(make_backbone, task, settings)
        # Φ is built and dropped, so that the classifier's first weights come from the same draws as DAERM's.
        self.width = DomainEncoder(make_backbone, task, settings).width
        self.register_buffer("blank", torch.zeros(self.width))

    def for_step(self, batch: Batch) -> Tensor:
        """See `Encoder.for_step`."""
        return self.blank.expand(len(batch.sizes), -1)

    def for_domain(self, unlabelled: Support) -> DomainCode:
        """See `Encoder.for_domain`."""
        return self.for_unknown_domain()

    def for_unknown_domain(self) -> DomainCode:
        """See `Encoder.for_unknown_domain`."""
        return DomainCode(self.blank)
