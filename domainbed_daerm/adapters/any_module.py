"""`adapt`, which fits a torch classifier that was trained anywhere to one site."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import DaermError, warn
from ..data.feed import Support
from ..data.intake import unlabelled_items
from ..settings.declared import DECLARED
from . import moments
from .base import Reference
from .calibrator import Calibrator
from .layers import LastLayer, NoLastLayer, independent_copy, sharing_copy, two_logits_from_one
from .site import Screened, SiteInputs, junk_warning

Classifier = TypeVar("Classifier", bound=nn.Module)

_SUPPORT_INPUTS = 500
_REFERENCE_INPUTS = 500
# A reference is no sample of the training inputs if this share of the site is of classes that it all but lacks,
_MOST_UNCOVERED = 0.2
_LACKING = 0.1  # which is to say that their share in it is below this times their share at the site.


@torch.no_grad()
def adapt(module: Classifier, unlabelled: Any, reference: Any = None, class_mix: str | None = None) -> Classifier:
    """Fit any torch classifier to one site, as `calibrate: both` does. No gradient is taken.

    Parameters
    ----------
    module : torch.nn.Module
        Maps a batch of inputs to logits, or to one logit for two classes. It may also give an object with the
        attribute `logits`, as a Hugging Face model does. It is left as it is. If the logits do not come from a
        `torch.nn.Linear`, only its batch norms are matched.
    unlabelled : tensor, array or loader
        Inputs of the site, as `module` takes them. A loader may give batches, pairs of a batch and its labels, or
        dicts with the key `pixel_values`. Labels are ignored. Of more than 500 inputs, a random sample is used.
    reference : tensor, array or loader, optional
        A random sample of the training inputs, in the same form. A few hundred are enough. Without it, the classes
        are taken to have been even in training, and the batch norms' own statistics stand in for the training
        inputs'. A warning says so. The same happens if the reference lacks many of the site's classes.
    class_mix : {"support", "training"}, optional
        With "support", the inputs to come are expected to have the class mix of `unlabelled`.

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
    DECLARED["class_mix"].checked("class_mix", class_mix)
    network = sharing_copy(_Logits(module))
    sample = Support(_batches_in(unlabelled)).sample(_SUPPORT_INPUTS, like=weight)
    first_batch = next(iter(sample))
    classes = network(first_batch).shape[1]
    calibrator = Calibrator(_steps_for(network, first_batch), network, classes, columns=0).to(weight.device)

    known = None if reference is None else Support(_batches_in(reference)).sample(_REFERENCE_INPUTS, like=weight)
    if known is None:
        calibrator.keep(_held_by(network, "Without `reference`"))
    elif _lacks_classes(_predicted_mix(network, known), _predicted_mix(network, sample)):
        calibrator.keep(_held_by(network, "Since `reference` seems to lack classes that the site has"))
    else:
        calibrator.measure(network, [known])

    input_size = None if known is None else float(torch.cat(list(known)).float().square().mean().sqrt())
    support = Screened(sample, input_size)
    if warning := junk_warning(support, names=None):
        warn(warning)
    adapted: Any = calibrator.adapt(network, SiteInputs(support, support if class_mix == "support" else None))
    return cast(Classifier, independent_copy(adapted.module))


class _Logits(nn.Module):
    """A user's module, as a function from a batch to its logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        output = self.module(x)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.dim() not in (1, 2):
            found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise DaermError(
                f"adapt needs a module that gives logits of the shape (inputs, classes), and this one gives {found}. "
                "Wrap it in a module that gives such logits."
            )
        return two_logits_from_one(logits.reshape(len(x), -1))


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


def _steps_for(network: nn.Module, x: Tensor) -> str:
    """The value of `calibrate` with every step that this network allows."""
    try:
        LastLayer.of(network, [x])
    except NoLastLayer:
        if moments.early_norms(network):
            return "moments"
        raise DaermError(
            "adapt changes a module's batch norms, and the torch.nn.Linear that gives its logits. This one has "
            "neither. If something follows its last linear layer, such as a softmax, leave that out."
        ) from None
    return "both"


def _predicted_mix(network: nn.Module, inputs: Support) -> Tensor:
    logits = torch.cat([network(x) for x in inputs])
    return torch.bincount(logits.argmax(1), minlength=logits.shape[1]).cpu() / len(logits)


def _lacks_classes(reference_mix: Tensor, site_mix: Tensor) -> bool:
    """The first rows of a sorted file would make most classes look rare, and their batch norms' inputs look shifted."""
    # Among very many classes, any sample lacks some by chance.
    is_lacking = reference_mix + 1 / _REFERENCE_INPUTS < _LACKING * site_mix
    return float(site_mix[is_lacking].sum()) > _MOST_UNCOVERED


def _held_by(network: nn.Module, reason: str) -> Reference:
    """What the network itself tells of its training inputs."""
    reference = Reference()
    assumed = "that the classes were even in training"
    if norms := moments.early_norms(network):
        means = torch.cat([norm.running_mean for norm in norms])
        deviations = torch.cat([norm.running_var for norm in norms]).sqrt()
        reference = Reference(moments=torch.stack([means, deviations]).float())
        assumed += ", and that the batch norms hold the training inputs' statistics, which frozen ones do not"
    warn(f"{reason}, adapt assumes {assumed}. Give a random sample of the training inputs to have that measured.")
    return reference
