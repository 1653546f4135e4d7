"""A trained model, and adapting it to a new domain."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .adapters.screening import Screened, junk_warning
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
from .data.sites import Unlabelled
from .data.unwrapping import Picture
from .evaluation.findings import Findings
from .evaluation.predicting import probabilities_of
from .method.algorithms.erm import ERM
from .method.algorithms.registry import find_algorithm
from .method.calibration import Calibration
from .method.predictor import Predictor
from .networks.backbones import without_weights
from .settings.declared import DECLARED, LOOP, names_in
from .storage.models import StoredModel, predicting_part, read_model, write_model

# A stored model has its averaged weights as its only ones, and predicts in full precision.
_FOR_PREDICTING = {"bf16": False, "fast": False, "proto_redraw": 0, "weight_average": False}
_SCREENED_VALUES = 2_000_000
_FAR_WARNING = (
    "This domain's prototype lies far from every training domain's, so the model has to extrapolate. "
    "Check that the inputs are preprocessed as in training, and check some predictions."
)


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
            trained = kind(stored.input_shape, len(self.classes), len(self.domains), hparams)
        assert isinstance(trained, ERM)  # every algorithm derives from it
        self.trained = trained
        self.trained.load_state_dict({**stored.tensors, "_extra_state": self.trained.get_extra_state()})
        self.trained.status.input_size = stored.input_size
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return device_of(self.trained.network)

    def adapt(self, unlabelled: Any, class_mix: str | None = None) -> nn.Module:
        """Fit the model to one domain. The model itself stays as it is.

        Parameters
        ----------
        unlabelled : tensor, DataFrame, folder, image paths, PIL images or loader
            Inputs of that domain. Tensors of images are taken as already preprocessed, and vectors are in the units
            of the training data. A loader may give batches or pairs of a batch and its labels, which are ignored.
            The source is read once, a batch at a time. Of more than `proto_points` inputs, a random sample is used.
            Junk and repeats are left out, and a warning names the junk.
        class_mix : {"support", "training"}, optional
            Whether the inputs to come have the class mix of these inputs, or that of the training data. By default,
            the model's setting of this name decides.

        Returns
        -------
        torch.nn.Module
            A plain module from a batch of inputs to their logits. Its attribute `prototype` has `mean`, `count` and
            `radius()`, and is None for an algorithm without prototypes. Its attribute `summary` says in words how far
            the site is from the training ones, which classes it seems to have, and how much adapting changed.
        """
        return self.adapt_to(unlabelled, class_mix)

    @torch.no_grad()
    def adapt_to(
        self,
        unlabelled: Any,
        class_mix: str | None = None,
        names: Sequence[str] | None = None,
        is_representative: bool = False,
    ) -> nn.Module:
        """`adapt`, for callers who know more of the inputs.

        Parameters
        ----------
        unlabelled, class_mix
            As for `adapt`.
        names : sequence of str, optional
            What a warning is to call each input.
        is_representative : bool
            Whether they are known to have the class mix of the inputs to come, so that no warning need doubt it.
        """
        trained = copy.copy(self.trained)  # it shares all layers, and may have settings of its own
        if class_mix is not None:
            checked = DECLARED["class_mix"].checked("class_mix", class_mix)
            trained.settings = dataclasses.replace(trained.settings, class_mix=checked)
        if not trained.reads_support and not trained.overrides("adapt"):
            return self._plain(trained.unadapted(), f"{self.algorithm} predicts alike for every site.")

        support = self._screened(unlabelled)
        adapted = trained.adapt(support)
        findings = Findings.of(trained, self.classes, support, adapted)
        warnings = [junk_warning(support, names), None if is_representative else findings.lack_of_classes()]
        if isinstance(adapted, Predictor) and adapted.code.is_far:
            warnings.append(_FAR_WARNING)
        for warning in filter(None, warnings):
            warn(warning)
        return self._plain(adapted, findings.summary())

    def _screened(self, unlabelled: Any) -> Screened:
        """Vectors are cheap, so more of them are screened than are used. A warning then names all of the junk."""
        used = self.trained.settings.proto_points
        shape = self.trained.input_shape
        looked_at = max(used, _SCREENED_VALUES // max(shape[0], 100)) if len(shape) == 1 else used
        support = Support(map(self.intake.for_network, self.intake.batches(unlabelled, self.device)))
        sample = support.sample(looked_at, like=next(self.trained.network.parameters()))
        return Screened(sample, self.intake.input_size, used)

    def predict(self, x: Any, domains: Any = None, support: Any = None, class_mix: str | None = None) -> np.ndarray:
        """Adapt to the inputs, and give the most likely of `labels` for each. The parameters are `predict_proba`'s."""
        return self.labels[self.predict_proba(x, domains, support, class_mix).argmax(1)]

    def predict_proba(
        self, x: Any, domains: Any = None, support: Any = None, class_mix: str | None = None
    ) -> np.ndarray:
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
        class_mix : {"support", "training"}, optional
            As for `adapt`.

        Returns
        -------
        numpy.ndarray
            A row for each input, and a column for each of `labels`.
        """
        from .data.in_memory import unlabelled  # pandas is slow to import.

        settings = self.trained.settings
        inputs = unlabelled(x, domains, self.intake, settings)
        site_column = domains if isinstance(domains, str) else None
        adapted_to = inputs if support is None else unlabelled(support, site_column, self.intake, settings)

        def adapt_to_site(site: str | None, rows: np.ndarray) -> nn.Module:
            return self.adapt_to_rows(adapted_to, rows, class_mix, is_representative=support is None)

        return probabilities_of(inputs, adapted_to, adapt_to_site, self.read)

    def adapt_to_rows(
        self,
        support: Unlabelled,
        rows: np.ndarray,
        class_mix: str | None,
        is_representative: bool = False,
    ) -> nn.Module:
        """`adapt_to` these rows of inputs that have been opened and have names."""
        batches = self.read(support.inputs.take(rows), "Adapting")
        return self.adapt_to(batches, class_mix, [support.names[row] for row in rows], is_representative)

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

    def calibrated_by(self, calibrate: str) -> "Model":
        """A copy that adapts as it would if it had been trained with this value of the setting `calibrate`."""
        other = copy.deepcopy(self)
        trained = other.trained
        trained.settings = dataclasses.replace(trained.settings, calibrate=calibrate)
        other._description.settings["calibrate"] = calibrate
        trained.calibration = None
        if calibrate != "none":
            trained.calibration = Calibration(trained.network, trained.task, trained.settings).to(self.device)
            trained.calibration.take_statistics(self.trained.calibration)
        return other

    def unadapted(self) -> nn.Module:
        """The control: a module with the same weights that has seen nothing of the new domain."""
        return self._plain(self.trained.unadapted(), "Nothing of the site was seen.")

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

    def _plain(self, adapted: Callable[[Tensor], Tensor], summary: str) -> nn.Module:
        plain: Any = adapted.folded() if isinstance(adapted, Predictor) else _Function(adapted, self.trained)
        plain = self.intake.taking_raw_inputs(plain, self.device)
        prototype = adapted.code.prototype if isinstance(adapted, Predictor) else None
        plain.prototype = prototype and dataclasses.replace(prototype, mean=prototype.mean.to(self.device))
        plain.summary = summary
        return plain.to(memory_format=torch.channels_last).requires_grad_(False).eval()


class _Function(nn.Module):
    """Whatever a user's own `adapt` returned, as a module. It may use the algorithm's weights, so it holds those."""

    def __init__(self, function: Callable[[Tensor], Tensor], algorithm: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.algorithm = algorithm

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
