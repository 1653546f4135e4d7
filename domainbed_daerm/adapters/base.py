"""What an adapter is, and what it may know of the training domains."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from ..data.feeding.support import Support


@dataclass(frozen=True)
class Reference:
    """Statistics of the training domains. One that was not measured is None.

    Attributes
    ----------
    class_mix : Tensor of shape (classes,)
        The share of each class in training.
    moments : Tensor of shape (2, channels)
        The mean and the standard deviation of the inputs of the early batch norms.
    column_moments : Tensor of shape (3, columns)
        For vectors, each column's mean, its variance within a domain, and the variance of the domains' means.
    class_means : Tensor of shape (classes, columns)
        For vectors, the mean input of each class, with each training domain's offset taken out.
    offset_noise : float
        The variance of a vector within its class and domain, over the variance of the domains' offsets.
    """

    class_mix: Tensor | None = None
    moments: Tensor | None = None
    column_moments: Tensor | None = None
    class_means: Tensor | None = None
    offset_noise: float | None = None


class Adapter:
    """A step that fits a trained network to the unlabelled inputs of one domain. It knows no algorithm.

    A subclass has a `name`, overrides `fit`, and is built without arguments. `register_adapter` makes it known.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import Adapter
    >>> class Centring(Adapter):
    ...     name = "centring"
    ...
    ...     def fit(self, network, support, reference):
    ...         network.bias -= torch.cat([network(x) for x in support]).mean(0)
    ...         return network
    >>> x = torch.randn(50, 4) + 3
    >>> with torch.no_grad():
    ...     adapted = Centring().fit(torch.nn.Linear(4, 2), [x], reference=None)
    >>> bool(adapted(x).mean(0).abs().max() < 1e-5)
    True
    """

    name: ClassVar[str]
    # True promises that `fit` calls `unshare` on each layer before it changes that layer. It then gets a copy that
    # shares its weights with the trained network, which costs almost no time or memory.
    unshares_layers: ClassVar[bool] = False

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """Adapt `network` to the domain that `support` comes from.

        Parameters
        ----------
        network : torch.nn.Module
            Maps a batch of inputs to logits. It is a copy in eval mode, so the adapter may change it.
        support : Support
            Yields the unlabelled inputs in batches on the network's device, as often as it is iterated.
        reference : Reference
            Statistics of the training domains.

        Returns
        -------
        torch.nn.Module
            Maps a batch of inputs to logits. It may be `network` itself.
        """
        raise NotImplementedError
