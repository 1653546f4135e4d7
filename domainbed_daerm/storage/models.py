"""Model files: our own safetensors, and DomainBed's model.pkl."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.errors import DaermError
from ..core.unpickling import read_torch_file
from ..networks.choice import is_large, is_normalised
from ..settings.declared import data_settings
from ..settings.earlier import completed
from .status import Status
from .tensors import prefixed, read_tensors, under, write_tensors
from .upgrades.datasets import upgraded_preprocessing

MODEL_NAME = "model.safetensors"


@dataclass(frozen=True)
class StoredModel:
    """`domains` are the training domains. `tensors` are the part of the algorithm's state that predicts."""

    algorithm: str
    input_shape: tuple[int, ...]
    classes: list[str]
    domains: list[str]
    preprocessing: dict[str, Any] | None
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    input_size: float | None = None  # the training inputs' root mean square


def predicting_part(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """An algorithm's state without what only training needs, and with any averaged weights as its network's."""
    kept = {k: v for k, v in state.items() if not k.startswith(("average.", "encoder.points", "_extra_state"))}
    return kept | prefixed("network.", under("average.", state))


def write_model(path: Path, model: StoredModel, **notes: Any) -> None:
    metadata = {field.name: getattr(model, field.name) for field in fields(model)}
    write_tensors(path, "model", metadata.pop("tensors"), metadata | notes)


def read_model(path: Path) -> StoredModel:
    """`path` is a model file, or a run folder with one."""
    if path.is_dir():
        found = [path / name for name in (MODEL_NAME, "model.pkl") if (path / name).is_file()]
        if not found:
            raise DaermError(f"{path} holds neither {MODEL_NAME} nor model.pkl. Give the folder of a finished run.")
        path = found[0]
    if not path.is_file():
        raise DaermError(f"There is no model {path}. Give a model file, or the folder of a finished run.")
    if path.suffix.lower() not in (".pkl", ".pt", ".pth"):
        tensors, metadata = read_tensors(path, "model")
        metadata |= {"input_shape": tuple(metadata["input_shape"]), "tensors": tensors}
        metadata["settings"] = completed(metadata["settings"])
        if metadata["preprocessing"]:
            metadata["preprocessing"] = upgraded_preprocessing(metadata["preprocessing"])
        return StoredModel(**{f.name: metadata[f.name] for f in fields(StoredModel) if f.name in metadata})
    try:
        return _from_domainbed(read_torch_file(path), path)
    except DaermError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise DaermError(f"{path} is not a model.pkl of DomainBed's train script ({error!r}). Give one.") from error


def _from_domainbed(saved: dict[str, Any], path: Path) -> StoredModel:
    state, shape = saved["model_dict"], tuple(saved["model_input_shape"])
    hparams = {"normalise_all": False, **completed(saved["model_hparams"])}  # a job records it where it is true
    if "network.centring.mean" not in state:
        hparams["centred_scale"] = None  # the hparams may not say, and then the default would
    if is_large(shape) and not hparams.get("backbone"):
        if hparams.get("vit"):
            raise DaermError("This model's backbone needs torch.hub, and so the network. Reload it in DomainBed.")
        # timm's ResNets have the layers and names of torchvision's.
        small = hparams.get("resnet18") and not hparams.get("resnet50_augmix")
        hparams["backbone"] = "resnet18" if small else "resnet50"
    if "_extra_state" in state:
        status, tensors = Status.from_tensor(state["_extra_state"]), predicting_part(state)
        if not status.pretrained:
            raise DaermError(f"{path} was saved before pretraining ended. Train it for more steps.")
    else:  # one of DomainBed's own classes
        status, hparams["calibrate"] = Status(seed=0), "none"  # which ignores that, as the other algorithms' setting
        tensors = {f"network.{key}": v for key, v in state.items() if key.startswith(("featurizer.", "classifier."))}
    classes, domains = [str(n) for n in range(saved["model_num_classes"])], [""] * saved["model_num_domains"]
    preprocessing = status.preprocessing or _usual_preprocessing(shape, saved["args"]["dataset"], hparams)
    if preprocessing:
        preprocessing = upgraded_preprocessing(preprocessing)
    name = str(saved["args"]["algorithm"])
    return StoredModel(
        name, shape, status.classes or classes, domains, preprocessing, hparams, tensors, status.input_size
    )


def _usual_preprocessing(shape: tuple[int, ...], dataset: str, hparams: dict[str, Any]) -> dict[str, Any] | None:
    if dataset == "RotatedDigits" and len(shape) == 1:
        return {"image": (1, 28, 28), "pooled": True}
    is_image = len(shape) == 3 and shape[0] in (1, 3)
    return {"image": shape, "normalised": is_normalised(shape, data_settings(hparams))} if is_image else None
