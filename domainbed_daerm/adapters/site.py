"""All that is known of the site that is being adapted to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from ..core.errors import warn
from ..data.feeding.support import Frozen, Support
from .screening import Screened


@dataclass(frozen=True)
class Labelled:
    """Some inputs of a site, as the network takes them, and the number of each one's class on the CPU."""

    batches: list[Tensor]
    labels: Tensor


class SiteInputs(Support):
    """A screened support that also tells what will be classified, and which labels are known.

    Parameters
    ----------
    support : Support
        It must bear being read more than once.
    to_come : iterable of Tensor, or None
        A sample of the inputs that will be classified. It is `support` itself if that stands for them. With None,
        they are unknown, and are expected to have the training mix of classes.
    labelled : Labelled, optional
    """

    def __init__(self, support: Support, to_come: Iterable[Tensor] | None, labelled: Labelled | None = None) -> None:
        self.support = support
        self.position = support.position
        self.to_come = to_come
        self.labelled = labelled

    @classmethod
    def of_sample(cls, support: Support, input_size: float | None, class_mix: str | None) -> "SiteInputs":
        """For a random sample of the inputs that will be scored, which is what a training job adapts to.

        Parameters
        ----------
        support : Support
        input_size : float or None
            The root mean square of the training inputs.
        class_mix : str or None
            The setting of this name.
        """
        # A training domain's support stays whole, since the network learnt from all of it.
        if support.position is None:
            support = Screened(support, input_size)
            if support.junk:
                warn(
                    f"Of one domain's inputs to adapt to, {len(support.junk)} look like junk, such as a code for a "
                    "missing value or a blank picture, and were left out. `daerm predict` names them."
                )
        return cls(support, None if class_mix == "training" else support)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.support)

    def through(self, network: Frozen) -> Iterable[Tensor]:
        """See `Support.through`."""
        return self.support.through(network)
