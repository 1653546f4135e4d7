"""`adapt`, which fits a torch classifier that was trained anywhere to one site."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import DaermError, warn
from ..data.feeding.support import Support
from ..data.unwrapping import unlabelled_items
from . import moments
from .base import Reference
from .layers import sharing_copy
from .recipe import Recipe
from .reference import measure_reference
from .screening import Screened, junk_warning
from .site import fit_to_site

Classifier = TypeVar("Classifier", bound=nn.Module)

_SUPPORT_INPUTS = 500
_REFERENCE_INPUTS = 500


@torch.no_grad()
def adapt(module: Classifier, unlabelled: Any, reference: Any = None) -> Classifier:
    """Fit any torch classifier to one site, by the moment step and the class step. No gradient is taken.

    Parameters
    ----------
    module : torch.nn.Module
        Maps a batch of inputs to logits, which must be the output of a `torch.nn.Linear`. It may also give an object
        with the attribute `logits`, as a Hugging Face model does. It is left as it is.
    unlabelled : tensor, array or loader
        Inputs of the site, as `module` takes them. A loader may give batches, pairs of a batch and its labels, or
        dicts with the key `pixel_values`. Labels are ignored. Of more than 500 inputs, a random sample is used.
    reference : tensor, array or loader, optional
        A random sample of the training inputs, in the same form. A few hundred are enough. Without it, the classes
        are taken to have been even in training, and the batch norms' own statistics stand in for the training
        inputs'. A warning says so.

    Returns
    -------
    torch.nn.Module
        A copy of `module` in eval mode, of the same class and with the same kind of output.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import adapt
    >>> network = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    >>> training_inputs = torch.randn(300, 4)
    >>> new_site = torch.randn(100, 4) + 1
    >>> adapted = adapt(network, new_site, reference=training_inputs)
    >>> adapted(new_site).shape
    torch.Size([100, 3])
    """
    weight = next(module.parameters(), None) if isinstance(module, nn.Module) else None
    if weight is None:
        raise DaermError(f"adapt takes a torch module with weights, and this {type(module).__name__} is none.")
    network = _Logits(module)
    sample = Support(_batches_in(unlabelled)).sample(_SUPPORT_INPUTS, like=weight)

    if reference is None:
        statistics = _held_by(network, sample)
    else:
        statistics = measure_reference(network, Support(_batches_in(reference)).sample(_REFERENCE_INPUTS, like=weight))

    support = Screened(sample, statistics.input_size)
    if warning := junk_warning(support, names=None):
        warn(warning)
    adapted: Any = fit_to_site(Recipe().adapters(), network, support, statistics)
    # The steps share all weights that they did not change with `module`.
    return copy.deepcopy(adapted.module)


class _Logits(nn.Module):
    """A user's module, as a function from a batch to its logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        output = self.module(x)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.dim() != 2 or logits.shape[1] < 2:
            found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise DaermError(
                f"adapt needs a module that gives logits of the shape (inputs, classes), with two classes or more. "
                f"This one gives {found}. Wrap it in a module that gives such logits."
            )
        return logits


def _batches_in(source: Any) -> Iterator[Tensor]:
    for item in unlabelled_items(source):
        batch = item.get("pixel_values") if isinstance(item, Mapping) else item
        x = torch.as_tensor(batch) if isinstance(batch, (Tensor, np.ndarray)) else None
        if x is None or x.dim() < 2 or not x.is_floating_point():
            raise DaermError(
                "adapt takes batches of floating-point inputs, preprocessed as the module takes them. Give one tensor "
                "with a row for each input, or a DataLoader."
            )
        yield x


def _held_by(network: nn.Module, support: Support) -> Reference:
    """What the network itself tells of its training inputs."""
    classes = sharing_copy(network)(next(iter(support))).shape[1]
    reference = Reference(class_mix=torch.full((classes,), 1 / classes))
    assumed = "that the classes were even in training"
    if norms := moments.early_norms(network):
        means = torch.cat([norm.running_mean for norm in norms])
        deviations = torch.cat([norm.running_var for norm in norms]).sqrt()
        reference = dataclasses.replace(reference, moments=torch.stack([means, deviations]).float())
        assumed += ", and that the batch norms hold the training inputs' statistics, which frozen ones do not"
    warn(f"Without `reference`, adapt assumes {assumed}. Give some training inputs to have that measured.")
    return reference
