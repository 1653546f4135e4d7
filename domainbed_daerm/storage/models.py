"""Model files: our own safetensors and DomainBed's model.pkl, with the status that travels in a state dict."""

import dataclasses
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import DaermError, refuse_later_version, warn
from ..core.unpickling import read_torch_file
from ..networks.choice import is_large, is_normalised
from ..settings.declared import data_settings
from .tensors import prefixed, read_tensors, under, write_tensors
from .upgrades import upgrade_state, upgraded_model_settings, upgraded_preprocessing, upgraded_status

# The part of an algorithm's state that is not a tensor. It travels in the state dict.

VERSION = 4


@dataclass
class Status:
    """How far training has come. DomainBed's model.pkl has no other place for the last three fields."""

    seed: int  # of the main steps' random choices
    steps: int = 0  # of the main phase, so far
    pretrained: bool = False  # whether the first phase is over
    pretraining: dict[str, float] = field(default_factory=dict)  # its final loss and accuracy
    digests: list[str] = field(default_factory=list)  # of the training inputs, by position
    classes: list[str] = field(default_factory=list)
    preprocessing: dict[str, Any] | None = None
    input_size: float | None = None  # the training inputs' root mean square

    def as_tensor(self) -> Tensor:
        """JSON as bytes in a tensor, which safetensors and restricted unpicklers both take."""
        text = json.dumps({"version": VERSION, **dataclasses.asdict(self)})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, state: Tensor) -> "Status":
        """The inverse of `as_tensor`, for any version up to today's."""
        stored = json.loads(bytes(state.tolist()))
        refuse_later_version(stored.pop("version"), VERSION, "This model")
        return cls(**upgraded_status(stored))


# Model files: our own safetensors, and DomainBed's model.pkl.

MODEL_NAME = "model.safetensors"
# A model.pkl of DomainBed's own algorithms has no place for anything of ours but its hparams.
TRANSFORM_KEY = "column_transform"
ADAPTED_KEY = "adapted_by_plugin"  # `calibrate` or `weight_average` took effect, which earlier releases ignored there
SUPPORT_KEY = "support_sizes"  # how many unlabelled inputs of each held-out domain the algorithm has seen
_PICKLE_SUFFIXES = (".pkl", ".pt", ".pth")
_ONLY_FOR_TRAINING = ("average.", "encoder.redraws.", "_extra_state")


@dataclass(frozen=True)
class StoredModel:
    """All that is needed to rebuild a trained model."""

    algorithm: str
    input_shape: tuple[int, ...]
    classes: list[str]
    domains: list[str]  # the training domains
    preprocessing: dict[str, Any] | None
    settings: dict[str, Any]
    tensors: dict[str, Tensor]  # the part of the algorithm's state that predicts
    input_size: float | None = None  # the training inputs' root mean square
    transform: dict[str, Any] | None = None  # from a raw vector to an input of `input_shape`, if they differ
    labels: list[Any] | None = None  # each class as the caller of `fit` gave it, such as a number


def predicting_part(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """An algorithm's state without what only training needs, and with any averaged weights as its network's."""
    kept = {name: tensor for name, tensor in state.items() if not name.startswith(_ONLY_FOR_TRAINING)}
    return kept | prefixed("network.", under("average.network.", state))


def write_model(path: Path, model: StoredModel, **notes: Any) -> None:
    """`notes`, such as the step, go into the header too."""
    metadata = {field.name: getattr(model, field.name) for field in fields(model) if field.name != "tensors"}
    write_tensors(path, "model", model.tensors, metadata | notes)


def read_model(path: Path) -> StoredModel:
    """The model of any release in today's form. `path` is a model file, or a run folder with one."""
    file = _model_file(path)
    if file.suffix.lower() not in _PICKLE_SUFFIXES:
        return _from_safetensors(file)
    try:
        return _from_domainbed(read_torch_file(file), file)
    except DaermError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise DaermError(f"{file} is not a model.pkl of DomainBed's train script ({error!r}). Give one.") from error


def _model_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise DaermError(f"There is no model {path}. Give a model file, or the folder of a finished run.")
    for name in (MODEL_NAME, "model.pkl"):
        if (path / name).is_file():
            return path / name
    raise DaermError(f"{path} holds neither {MODEL_NAME} nor model.pkl. Give the folder of a finished run.")


def _from_safetensors(path: Path) -> StoredModel:
    tensors, metadata = read_tensors(path, "model")
    upgrade_state(tensors)
    metadata["settings"] = upgraded_model_settings(metadata["settings"])
    if metadata["preprocessing"]:
        metadata["preprocessing"] = upgraded_preprocessing(metadata["preprocessing"])
    metadata["input_shape"] = tuple(metadata["input_shape"])
    described = {field.name: metadata[field.name] for field in fields(StoredModel) if field.name in metadata}
    return StoredModel(**described, tensors=tensors)


def _from_domainbed(saved: dict[str, Any], path: Path) -> StoredModel:
    state = saved["model_dict"]
    shape = tuple(saved["model_input_shape"])
    # A job records `normalise_all` where it is true.
    hparams = {"normalise_all": False, **upgraded_model_settings(saved["model_hparams"])}
    if "network.centring.mean" not in state:
        hparams["centred_scale"] = None  # the hparams may not say, and then the default would
    if is_large(shape) and not hparams.get("backbone"):
        hparams["backbone"] = _timm_twin(hparams)

    is_ours = "_extra_state" in state
    if is_ours:
        status = Status.from_tensor(state["_extra_state"])
        if not status.pretrained:
            raise DaermError(f"{path} was saved before pretraining ended. Train it for more steps.")
        upgrade_state(state)
        tensors = predicting_part(state)
    else:
        status = Status(seed=0)
        if hparams.get(ADAPTED_KEY) and hparams["calibrate"] != "none":
            warn(
                f"The job was scored with calibrate={hparams['calibrate']}, but {path} holds only weights, so this "
                "model is not calibrated. In Python, `adapt(model.unadapted(), support, training_inputs)` does that."
            )
        hparams["calibrate"] = "none"
        layers = {name: tensor for name, tensor in state.items() if name.startswith(("featurizer.", "classifier."))}
        tensors = prefixed("network.", layers)

    return StoredModel(
        algorithm=str(saved["args"]["algorithm"]),
        input_shape=shape,
        classes=status.classes or [str(number) for number in range(saved["model_num_classes"])],
        domains=[""] * saved["model_num_domains"],
        preprocessing=status.preprocessing or _usual_preprocessing(shape, saved["args"]["dataset"], hparams),
        settings=hparams,
        tensors=tensors,
        input_size=status.input_size,
        transform=hparams.pop(TRANSFORM_KEY, None),
    )


def _timm_twin(hparams: dict[str, Any]) -> str:
    """The timm model with the layers and names of the torchvision ResNet that DomainBed built."""
    if hparams.get("vit"):
        raise DaermError("This model's backbone needs torch.hub, and so the network. Reload it in DomainBed.")
    if hparams.get("resnet18") and not hparams.get("resnet50_augmix"):
        return "resnet18"
    return "resnet50"


def _usual_preprocessing(shape: tuple[int, ...], dataset: str, hparams: dict[str, Any]) -> dict[str, Any] | None:
    if dataset == "RotatedDigits" and len(shape) == 1:
        return {"image": (1, 28, 28), "pooled": True, "normalised": False}
    is_image = len(shape) == 3 and shape[0] in (1, 3)
    if is_image:
        return {"image": shape, "normalised": is_normalised(shape, data_settings(hparams))}
    return None
