"""A trained model, and adapting it to a new domain."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .core.devices import device_of
from .core.errors import DaermError, warn
from .core.seeding import seeded
from .data.column_transform import ColumnTransform
from .data.feeding.support import Support
from .data.files import ImageFiles
from .data.inputs import Inputs
from .data.intake import Intake, is_frame
from .data.labels import as_stored, labels_of
from .data.preprocessing import Preprocessing
from .data.unwrapping import Picture
from .evaluation.predicting import probabilities_of
from .method.algorithms.registry import find_algorithm
from .method.predictor import Predictor
from .networks.backbones import without_weights
from .settings.declared import LOOP, names_in
from .storage.models import StoredModel, predicting_part, read_model, write_model

# A stored model has its averaged weights as its only ones, and predicts in full precision.
_FOR_PREDICTING = {"bf16": False, "fast": False, "proto_redraw": 0, "weight_average": False}


def load(path: str | os.PathLike[str]) -> "Model":
    """Open a trained model. This needs neither a network connection nor DomainBed.

    Parameters
    ----------
    path : str or path
        A run's folder, its model.safetensors, a file of `Model.save`, or DomainBed's model.pkl.

    Returns
    -------
    Model
        On the CPU. Move it with `.to(device)`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import load
    >>> from domainbed_daerm.cli import main
    >>> _ = main("train RotatedDigits --algorithm DAERMPlus --steps 1 --output_dir run".split())
    Read 5000 inputs ...
    >>> model = load("run")
    >>> new_site = torch.rand(100, *model.input_shape)
    >>> classifier = model.adapt(new_site)
    >>> classifier(new_site).shape
    torch.Size([100, 10])
    """
    stored = read_model(Path(path).expanduser())
    try:
        return Model(stored)
    except (RuntimeError, KeyError) as error:
        raise DaermError(
            f"The weights in {path} do not fit the network that its settings describe. If it comes from a fork of "
            f"DomainBed with other networks, reload it there. ({str(error)[:300]})"
        ) from error


class Model(nn.Module):
    """A trained model. `predict` adapts it to a domain and classifies, and `adapt` gives a torch module that does.

    Attributes
    ----------
    algorithm : str
        The name of the algorithm that trained it.
    classes : list of str
        The name of the class of each logit.
    labels : numpy.ndarray
        The same classes as `predict` gives them: in the type that `fit` got, or as numbers if their names are numbers.
    input_shape : tuple of int
        The shape of one input.
    """

    def __init__(self, stored: StoredModel, labels: np.ndarray | None = None) -> None:
        super().__init__()
        self._description = dataclasses.replace(stored, tensors={})
        self.algorithm = stored.algorithm
        self.classes = stored.classes
        self.labels = labels_of(stored.classes, stored.labels) if labels is None else labels
        self.domains = stored.domains
        preprocessing = Preprocessing.from_json(stored.preprocessing)
        transform = ColumnTransform.from_json(stored.transform)
        self.intake = Intake(stored.input_shape, preprocessing, stored.input_size, transform)
        self.input_shape = self.intake.input_shape

        kind = find_algorithm(stored.algorithm)
        kind.refuse_own("predict")
        relevant = kind.declared().keys() - names_in(LOOP)
        hparams = {name: value for name, value in stored.settings.items() if name in relevant} | _FOR_PREDICTING
        # The layers' first weights are thrown away, so they must neither be downloaded nor move the caller's seed.
        with seeded(0), without_weights():
            self.trained = kind(stored.input_shape, len(self.classes), len(self.domains), hparams)
        self.trained.load_state_dict({**stored.tensors, "_extra_state": self.trained.get_extra_state()})
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return device_of(self.trained.network)

    @torch.no_grad()
    def adapt(self, unlabelled: Any) -> nn.Module:
        """Fit the model to one domain. The model itself stays as it is.

        Parameters
        ----------
        unlabelled : tensor, DataFrame, folder, image paths, PIL images or loader
            Inputs of that domain. Tensors of images are taken as already preprocessed, and vectors are in the units
            of the training data. A loader may give batches or pairs of a batch and its labels, which are ignored.
            The source is read once, a batch at a time. Of more than `proto_points` inputs, a random sample is used.

        Returns
        -------
        torch.nn.Module
            A plain module from a batch of inputs to their logits. Its attribute `prototype` has `mean`, `count` and
            `radius()`, and is None for an algorithm without prototypes.
        """
        support = Support(map(self.intake.for_network, self.intake.batches(unlabelled, self.device)))
        support = support.sample(self.trained.settings.proto_points, like=next(self.trained.network.parameters()))
        adapted = self.trained.adapt(support)
        if isinstance(adapted, Predictor) and adapted.code.is_far:
            warn(
                "This domain's prototype lies far from every training domain's, so the model has to extrapolate. "
                "Check that the inputs are preprocessed as in training, and check some predictions."
            )
        return self._plain(adapted)

    def predict(self, x: Any, domains: Any = None, support: Any = None, **adapting: Any) -> np.ndarray:
        """Adapt to the inputs, and give the most likely of `labels` for each. The parameters are `predict_proba`'s."""
        return self.labels[self.predict_proba(x, domains, support, **adapting).argmax(1)]

    def predict_proba(self, x: Any, domains: Any = None, support: Any = None, **adapting: Any) -> np.ndarray:
        """Adapt to the inputs, and give each one's class probabilities. The model itself stays as it is.

        Parameters
        ----------
        x : array, tensor, DataFrame, path, image paths, PIL images or loader
            Inputs in the form in which `fit` takes them, or a path as `daerm predict` takes it. They count as one
            site unless they name their sites, as a table does that has the domain column of the training table.
        domains : array-like or str, optional
            The site of each row, or the column that has them. The model is adapted to each site separately.
        support : optional
            Other inputs of the same site, to adapt to in place of `x`. Give these if `x` has only a few rows.
        **adapting
            The keywords of `adapt`.

        Returns
        -------
        numpy.ndarray
            A row for each input, and a column for each of `labels`.
        """
        from .data.in_memory import unlabelled  # pandas is slow to import.

        def adapt_to(site: str | None, inputs: Inputs) -> nn.Module:
            return self.adapt(self.read(inputs, "Adapting"), **adapting)

        settings = self.trained.settings
        inputs = unlabelled(x, domains, self.intake, settings)
        if support is None:
            return probabilities_of(inputs, inputs, adapt_to, self.read)
        site_column = domains if isinstance(domains, str) else None
        return probabilities_of(inputs, unlabelled(support, site_column, self.intake, settings), adapt_to, self.read)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load` and the commands open. One that is already there is replaced.

        Parameters
        ----------
        path : str or path
            It must end in .safetensors.
        """
        file = Path(path).expanduser()
        if file.suffix != ".safetensors":
            raise DaermError(f"A model is saved as one .safetensors file, such as model.safetensors, not as {path}.")
        tensors = predicting_part(self.trained.state_dict())
        write_model(file, dataclasses.replace(self._description, tensors=tensors, labels=as_stored(self.labels)))

    def unadapted(self) -> nn.Module:
        """The control: a module with the same weights that has seen nothing of the new domain."""
        return self._plain(self.trained.unadapted())

    def preprocess(self, paths: Picture | Sequence[Picture]) -> Tensor:
        """Prepare images as in training, or a table's rows for the module that `adapt` gives.

        Parameters
        ----------
        paths : path, folder, PIL image, sequence of paths or images, or DataFrame

        Returns
        -------
        Tensor
            One batch of inputs, on the model's device.
        """
        if is_frame(paths):
            return self.intake.from_frame(paths).to(self.device)
        return self.intake.from_pictures(paths, self.device)

    def read(self, inputs: Inputs, label: str) -> Iterator[Tensor]:
        """A dataset's inputs in batches on the model's device, under a progress bar with this label."""
        return self.intake.read(inputs, self.device, label)

    def for_export(self, adapted: nn.Module, inputs: Inputs) -> tuple[nn.Module, Tensor, dict[str, Any] | None]:
        """The whole network for inputs like these, an example of what it takes, and how an image becomes that."""
        preprocessing = self.intake.preprocessing
        description = preprocessing.described() if preprocessing else None
        if not isinstance(inputs, ImageFiles):
            takes_features = preprocessing is not None and preprocessing.backbone is not None
            if self.intake.transform:
                description = self.intake.transform.described()
            elif takes_features:
                description = None
            return adapted, next(self.read(inputs, "")), description
        example = self.intake.pixels(list(inputs.rows), self.device)
        backbone = self.intake.frozen_backbone(self.device)
        whole = adapted if backbone is None else nn.Sequential(backbone.network, adapted).eval()
        return whole, example, description

    def forward(self, x: Tensor) -> Tensor:
        """Refuses, since the domain of `x` is unknown."""
        raise DaermError("A model predicts for one domain. Use `model.predict(x)`, or `model.adapt(unlabelled)`.")

    def _plain(self, adapted: Callable[[Tensor], Tensor]) -> nn.Module:
        plain: Any = adapted.folded() if isinstance(adapted, Predictor) else _Function(adapted, self.trained)
        plain = self.intake.taking_raw_inputs(plain, self.device)
        prototype = adapted.code.prototype if isinstance(adapted, Predictor) else None
        plain.prototype = prototype and dataclasses.replace(prototype, mean=prototype.mean.to(self.device))
        return plain.to(memory_format=torch.channels_last).requires_grad_(False).eval()


class _Function(nn.Module):
    """Whatever a user's own `adapt` returned, as a module. It may use the algorithm's weights, so it holds those."""

    def __init__(self, function: Callable[[Tensor], Tensor], algorithm: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.algorithm = algorithm

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
