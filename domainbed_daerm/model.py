"""A trained model, and adapting it to a new domain."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from .adapters.site import SiteInputs, junk_warning
from .algorithm.predicting import Predictor
from .core.devices import device_of, usual_modes
from .core.errors import DaermError, warn
from .core.seeding import seeded
from .data.columns import ColumnTransform
from .data.dataset import Domain, as_stored, labels_of
from .data.feed import Support
from .data.few_labels import labelled_rows, labels_beside
from .data.images import ImageFiles
from .data.in_memory import of_one_site
from .data.in_memory import unlabelled as opened
from .data.inputs import Inputs
from .data.intake import Intake
from .data.preprocessing import Preprocessing
from .data.readers.formats import is_parquet
from .data.sites import Unlabelled
from .evaluation.predicting import Findings, Predictions, Site, SiteModel, SitePreparer, predictions_for
from .networks.backbones import without_weights
from .settings.declared import DECLARED, LOOP, names_in
from .storage.models import StoredModel, predicting_part, read_model, write_model
from .variants.erm import ERM
from .variants.registry import find_algorithm

# A stored model has its averaged weights as its only ones, and predicts in full precision.
_FOR_PREDICTING = {"bf16": False, "fast": False, "proto_redraw": 0, "weight_average": False}
_FAR_WARNING = (
    "This domain's prototype lies far from every training domain's, so the model has to extrapolate. "
    "Check that the inputs are preprocessed as in training, and check some predictions."
)


@usual_modes()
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

    @property
    def takes_labels(self) -> bool:
        """Whether labels of a new site can change it. They act on the last layer, through the usual way to adapt."""
        *_, last_layer = self.trained.network.classifier.modules()
        return type(last_layer).forward is nn.Linear.forward and not self.trained.overrides("adapt")

    @usual_modes()
    def adapt(self, unlabelled: Any, class_mix: str | None = None, labels: Any = None) -> SiteModel:
        """Fit the model to one site. The model itself stays as it is.

        Parameters
        ----------
        unlabelled : tensor, array, DataFrame, path, image paths, PIL images or loader
            Inputs of that site. Tensors of images are taken as already preprocessed, and vectors are in the units
            of the training data. A loader may give batches or pairs of a batch and its labels, which are ignored.
            The source is read once, a batch at a time. Of more than `proto_points` inputs, a random sample is used.
            Junk and repeats are left out, and a warning names the junk.
        class_mix : {"support", "training"}, optional
            Whether the inputs to come have the class mix of these inputs, or that of the training data. Unless this
            or the model's setting of this name says "support", the training mix is expected.
        labels : array-like or str, optional
            The label of each input, with None or NaN where it is unknown, or the DataFrame's column that has them.

        Returns
        -------
        torch.nn.Module
            A plain module from a batch of inputs to their logits, which also has `predict` and `predict_proba`. Its
            attribute `prototype` has `mean`, `count` and `radius()`, and is None for an algorithm without prototypes.
            Its attribute `summary` says in words how far the site is from the training ones, which classes it seems
            to have, and how much adapting changed.
        """
        is_table = _is_table(unlabelled) or (self.intake.columns is not None and isinstance(unlabelled, np.ndarray))
        if labels is None and not is_table:
            return self.adapt_to(unlabelled, class_mix)

        unlabelled, labels = labels_beside(unlabelled, labels)
        site = of_one_site(unlabelled, self.intake, self.trained.settings)
        known = None if labels is None else labelled_rows(site.inputs, labels, self.classes, self.labels)
        return self.adapt_to(self.read(site.inputs, "Adapting"), class_mix, site.names, labelled=known)

    @torch.no_grad()
    def adapt_to(
        self,
        unlabelled: Any,
        class_mix: str | None = None,
        names: Sequence[str] | None = None,
        *,
        is_representative: bool = False,
        to_come: Inputs | None = None,
        labelled: Domain | None = None,
        doubt: Callable[[str], None] = warn,
    ) -> SiteModel:
        """`adapt`, for callers who know more of the inputs.

        Parameters
        ----------
        unlabelled : tensor, array, folder, image paths, PIL images or loader
        class_mix
            As for `adapt`.
        names : sequence of str, optional
            What a warning is to call each input.
        is_representative : bool
            Whether they are the inputs that will be classified, or a random sample of those.
        to_come : Inputs, optional
            The inputs that will be classified, if those are others.
        labelled : Domain, optional
            Labelled inputs of the site.
        doubt : callable
            Is told what looks wrong with the inputs.
        """
        if not isinstance(class_mix, (str, type(None))):
            raise DaermError('`class_mix` is "support" or "training". Give any labels by name, as in `labels=y`.')
        class_mix = DECLARED["class_mix"].checked("class_mix", class_mix) or self.trained.settings.class_mix
        trained = self.trained if not labelled else self._able_to_learn()

        intake = self.intake
        batches: Iterable[Tensor] = intake.batches(unlabelled, self.device)
        if intake.has_limits:
            batches = list(batches)
            intake, doubts = intake.at_site(batches)
            if batches and not is_representative:  # otherwise the cells are named when they are classified
                doubts += intake.wild_cells(torch.cat(batches), names.__getitem__ if names else "row {}".format)
            for sentence in doubts:
                doubt(sentence)
        if not trained.reads_support and not trained.overrides("adapt"):
            return self._plain(trained.unadapted(), f"{self.algorithm} predicts alike for every site.", intake)

        preparer = SitePreparer(trained, intake)
        screened = preparer.screened(batches)
        support = Support([intake.straightened(x) for x in screened])
        if class_mix == "support" or (class_mix is None and is_representative):
            expected: Iterable[Tensor] | None = support
        elif class_mix is None and to_come is not None:
            expected = preparer.sample_of(to_come)
        else:
            expected = None
        site = SiteInputs(support, expected, preparer.labelled(labelled) if labelled else None)
        adapted = trained.adapt(site)

        if warning := junk_warning(screened, names):
            doubt(warning)
        if isinstance(adapted, Predictor) and adapted.code.is_far:
            doubt(_FAR_WARNING)
        return self._plain(adapted, Findings.of(trained, self.classes, screened, site, adapted).summary(), intake)

    def _able_to_learn(self) -> ERM:
        """The algorithm with a calibrator, which is what takes labels. One for `none` corrects nothing else."""
        if not self.takes_labels:
            raise DaermError(
                f"{self.algorithm} has an `adapt` of its own or no plain linear last layer, so it cannot learn from "
                "labels. Leave them out."
            )
        if self.trained.calibrator is not None:
            return self.trained
        trained = copy.copy(self.trained)
        trained._modules = dict(trained._modules)  # it shares all layers, but the model must not gain one
        trained.calibrator = trained.make_calibrator("none")
        return trained

    def predict(self, x: Any, domains: Any = None, support: Any = None, class_mix: str | None = None) -> np.ndarray:
        """Adapt to the inputs, and give the most likely of `labels` for each. The parameters are `predict_proba`'s."""
        return self.labels[self.predict_proba(x, domains, support, class_mix).argmax(1)]

    @usual_modes()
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
            Whose class mix `x` is expected to have. By default it is estimated from `x` itself.

        Returns
        -------
        numpy.ndarray
            A row for each input, and a column for each of `labels`.
        """
        settings = self.trained.settings
        inputs = opened(x, domains, self.intake, settings)
        site_column = domains if isinstance(domains, str) else None
        adapted_to = None if support is None else opened(support, site_column, self.intake, settings)
        return self.classify(inputs, adapted_to, class_mix).probabilities

    def classify(
        self,
        inputs: Unlabelled,
        support: Unlabelled | None,
        class_mix: str | None,
        labelled: Mapping[str | None, Domain] | None = None,
    ) -> Predictions:
        """`predict_proba` for inputs that have been opened, with any labelled inputs of each site."""
        unlabelled = support or inputs

        def adapt_to_site(site: Site) -> SiteModel:
            return self.adapt_to_rows(
                unlabelled,
                site.support_rows,
                class_mix,
                is_representative=support is None,
                to_come=inputs.inputs.take(site.rows),
                labelled=(labelled or {}).get(site.name),
                doubt=site.doubts.append,
            )

        return predictions_for(inputs, unlabelled, adapt_to_site)

    def adapt_to_rows(self, support: Unlabelled, rows: np.ndarray, class_mix: str | None, **known: Any) -> SiteModel:
        """`adapt_to` these rows of inputs that have been opened and have names. `known` are its other keywords."""
        batches = self.read(support.inputs.take(rows), "Adapting")
        return self.adapt_to(batches, class_mix, [support.names[row] for row in rows], **known)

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

    @usual_modes()
    def calibrated_by(self, calibrate: str) -> "Model":
        """A copy that adapts as it would if it had been trained with this value of the setting `calibrate`."""
        other = copy.deepcopy(self)
        trained = other.trained
        trained.settings = dataclasses.replace(trained.settings, calibrate=calibrate)
        other._description.settings["calibrate"] = calibrate
        if calibrate != self.trained.settings.calibrate:
            trained.calibrator = None if calibrate == "none" else trained.make_calibrator(calibrate)
            if trained.calibrator is not None:
                trained.calibrator.take_statistics(self.trained.calibrator)
        return other

    @usual_modes()
    def unadapted(self) -> nn.Module:
        """The control: a module with the same weights that has seen nothing of the new domain."""
        return self._plain(self.trained.unadapted(), "Nothing of the site was seen.", self.intake)

    @usual_modes()
    def preprocess(self, paths: Any) -> Tensor:
        """Prepare inputs for the `forward` of the module that `adapt` gives.

        Parameters
        ----------
        paths : array, tensor, DataFrame, path, image paths, PIL images or loader
            Whatever `predict` takes.

        Returns
        -------
        Tensor
            One batch of inputs, on the model's device.
        """
        inputs = opened(paths, None, self.intake, self.trained.settings).inputs
        return torch.cat(list(self.read(inputs, "Reading")))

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

    def _plain(self, adapted: Callable[[Tensor], Tensor], summary: str, intake: Intake) -> SiteModel:
        network = adapted.folded() if isinstance(adapted, Predictor) else _Function(adapted, self.trained)
        network = intake.taking_raw_inputs(network, self.device)
        prototype = adapted.code.prototype if isinstance(adapted, Predictor) else None
        prototype = prototype and dataclasses.replace(prototype, mean=prototype.mean.to(self.device))
        plain: Any = SiteModel(network, intake, self.trained.settings, self.labels, summary, prototype)
        return plain.to(memory_format=torch.channels_last).requires_grad_(False).eval()


def _is_table(source: Any) -> bool:
    """Whether the inputs are a DataFrame or a file, either of which may name sites."""
    if not isinstance(source, (str, os.PathLike)):
        return isinstance(source, pd.DataFrame)
    path = Path(source).expanduser()
    return path.is_file() or is_parquet(path)


class _Function(nn.Module):
    """Whatever a user's own `adapt` returned, as a module. It may use the algorithm's weights, so it holds those."""

    def __init__(self, function: Callable[[Tensor], Tensor], algorithm: ERM) -> None:
        super().__init__()
        self.network = algorithm.network  # It comes first and so shows the device, since Φ may rest on the CPU.
        self.function = function
        self.algorithm = algorithm

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
