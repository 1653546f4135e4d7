"""What a result was made from: a digest of its data, and one of its backbone's weights.

Both go by content, so a file may be moved or copied. With the run's settings, which decide how the data is
preprocessed, they are all that two runs must share to count as runs of one experiment.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..core.errors import DaermError, option
from ..networks.backbones import weights_sources, with_backbone_config
from ..networks.checkpoints import Checkpoint, file_and_place
from ..settings.declared import Settings
from ..storage.cache import images_digest, remembered
from . import digits
from .columns import as_read
from .dataset import Dataset
from .inputs import Inputs, digest_of, in_batches
from .preprocessing import Preprocessing

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Identity:
    """The two digests. Either is None for what is known by its name alone, and where an earlier release took none."""

    data: str | None = None
    weights: str | None = None


def differ(first: str | None, second: str | None) -> bool:
    """Whether two digests show a difference. One that was not taken shows none."""
    return first is not None and second is not None and first != second


def refuse_other_data(digest: str | None, digest_of_run: str | None, source: str) -> None:
    """Stop if a finished run's splits are to be drawn again, from other data than it had."""
    if differ(digest, digest_of_run):
        raise DaermError(
            f"{source} is not the data of this run: its inputs, labels or splits differ. "
            f"Give that data with {option('data')}, "
            "or score the model on this with `daerm evaluate`."
        )


def data_digest(dataset: Dataset, source: str) -> str:
    """A hash of the names, and of every row's input, label, split and subject, in order.

    It takes the inputs as they are stored, before any standardising, so no seed, held-out domain or setting
    changes it.

    Parameters
    ----------
    dataset
        The data.
    source
        The DATA from which it was opened.
    """
    if source == digits.NAME:  # its inputs are computed from the settings, and nobody can edit it
        return _hash_of(digits.NAME)
    domains = dataset.domains
    if dataset.has_files:
        inputs = images_digest([path for domain in domains for path in domain.inputs.rows])
    else:
        inputs = _hash_of([_arrays_digest(as_read(domain.inputs)) for domain in domains])
    if dataset.columns:  # A cell holds only its category's number, and a model finds its columns by their names.
        inputs = _hash_of([inputs, dataset.columns.names, dataset.columns.categories])
    splits = [domain.splits for domain in domains if domain.splits is not None]
    splits += [domain.subjects for domain in domains if domain.subjects is not None]  # they decide the splits too
    return labelled_digest(inputs, dataset.names, dataset.classes, [domain.labels for domain in domains], splits)


def labelled_digest(
    inputs: str, names: list[str], classes: list[str], labels: Sequence[np.ndarray], splits: Sequence[np.ndarray] = ()
) -> str:
    """`data_digest`, from the digest of the `inputs` and from each domain's name, labels and any fixed splits."""
    columns = digest_of(torch.from_numpy(column.astype(np.int64)) for column in [*labels, *splits])
    return _hash_of([inputs, names, classes, columns])


def weights_digest(settings: Settings) -> str | None:
    """A hash of the tensors that the backbone is loaded from, and of what their publisher says about them.

    It is None for a network that is trained from scratch, and for weights that timm downloads by its name for them.
    The tensors are taken from their file and not from the network. There they may have been resampled to the image
    size, which another machine would round differently.
    """
    sources = weights_sources(settings)
    if not sources:
        return None
    tensors = [_checkpoint_digest(source) for source in sources]
    return _hash_of([tensors, with_backbone_config(settings).backbone_config or None])


def features_mismatch(given: Preprocessing | None, expected: Preprocessing | None) -> str | None:
    """What to say if features that were made as `given` are not of the kind that a model `expected`."""
    if given is None or expected is None or given.backbone is None or expected.backbone is None:
        return None
    have_same_weights = given.weights_digest is not None and given.weights_digest == expected.weights_digest
    # A published config gives the architecture and is in the digest. Then the name is just where the files lay.
    name_is_a_place = have_same_weights and "architecture" in (given.backbone_config or {})
    if given.backbone != expected.backbone and not name_is_a_place:
        return f"These are features of {given.backbone}, and the model was trained on those of {expected.backbone}."

    if (given.backbone_config or None) != (expected.backbone_config or None):
        return (
            f"These features were made with {_weights_in_words(given)} under another config.json than those that the "
            f"model was trained on, which were made with {_weights_in_words(expected)}."
        )
    has_one_a_file = (given.backbone_weights is None) != (expected.backbone_weights is None)
    if differ(given.weights_digest, expected.weights_digest) or (has_one_a_file and not have_same_weights):
        return (
            f"These features were made with other weights than those that the model was trained on: "
            f"{_weights_in_words(given)}, and not {_weights_in_words(expected)}."
        )
    if (given.image, given.normalised) != (expected.image, expected.normalised):
        return (
            f"These are features of {_images_in_words(given)}, and the model was trained on those of "
            f"{_images_in_words(expected)}. See {option('image_size')} of `daerm features`."
        )
    return None


def features_doubt(given: Preprocessing | None, expected: Preprocessing | None) -> str | None:
    """What to say if such features name other weights files, and an earlier release took no digest of one."""
    if given is None or expected is None or (given.weights_digest and expected.weights_digest):
        return None
    if not given.backbone_weights or expected.backbone_weights in (None, given.backbone_weights):
        return None
    return (
        f"These features were made with {given.backbone_weights}, and the model's with {expected.backbone_weights}. "
        "An earlier release took no digest, so check that the two files held the same weights."
    )


def _weights_in_words(preprocessing: Preprocessing) -> str:
    source = preprocessing.backbone_weights or f"the published weights of {preprocessing.backbone}"
    return f"{source} (digest {preprocessing.weights_digest[:8]})" if preprocessing.weights_digest else source


def _images_in_words(preprocessing: Preprocessing) -> str:
    return f"{'normalised' if preprocessing.normalised else 'unnormalised'} images of shape {preprocessing.image}"


def _arrays_digest(inputs: Inputs) -> str:
    return digest_of(map(inputs.load, in_batches(np.arange(len(inputs)), _ROWS_AT_ONCE)))


def _checkpoint_digest(source: str) -> str:
    """The names only order the tensors, so neither the file's format nor a wrapper's prefix changes it."""
    path, place = file_and_place(source)

    def compute() -> str:
        tensors = Checkpoint(source).at(place)
        # NumPy has no bfloat16, so the values are taken as bytes.
        return digest_of(tensors[name].detach().reshape(-1).view(torch.uint8) for name in sorted(tensors))

    if not path.is_file():
        return compute()  # which says what is missing
    return remembered([str(path)], f"tensors at {place!r}", compute)


def _hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
