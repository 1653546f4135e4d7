"""Model files: our own safetensors, and DomainBed's model.pkl."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..method.algorithms import ALGORITHMS, DAERM
from ..method.baselines import ERM, read_status
from ..method.errors import DaermError
from ..method.settings import DECLARED, LOOP, Settings, is_small, names_in
from ..method.unpickling import read_torch_file
from .tensors import prefixed, read_tensors, under, write_tensors

MODEL_NAME = "model.safetensors"


@dataclass(frozen=True)
class StoredModel:
    """`network` is the classifier's state. `encoder` is empty for the baselines."""

    algorithm: str
    input_shape: tuple[int, ...]
    classes: list[str]
    preprocessing: dict[str, Any] | None
    settings: Settings
    network: dict[str, Tensor]
    encoder: dict[str, Tensor]


def write_model(path: Path, algorithm: ERM, about: dict[str, Any]) -> None:
    """`about` holds `classes` and `preprocessing`, and whatever else describes the run."""
    tensors = prefixed("network.", algorithm.predictor.state_dict())
    if isinstance(algorithm, DAERM):
        tensors |= prefixed("encoder.", _for_prediction(algorithm.encoder.state_dict()))
    known = {
        "algorithm": algorithm.name,
        "input_shape": algorithm.input_shape,
        "settings": dataclasses.asdict(algorithm.settings),
    }
    write_tensors(path, "model", tensors, {**about, **known})


def read_model(path: Path) -> StoredModel:
    """`path` is a model file, or a run folder with one."""
    if path.is_dir():
        found = [path / name for name in (MODEL_NAME, "model.pkl") if (path / name).is_file()]
        if not found:
            raise DaermError(f"{path} holds neither {MODEL_NAME} nor model.pkl. Give the folder of a finished run.")
        path = found[0]
    if not path.is_file():
        raise DaermError(f"There is no model {path}. Give a model file, or the folder of a finished run.")
    if path.suffix.lower() in (".pkl", ".pt", ".pth"):
        return _from_domainbed(path)
    tensors, about = read_tensors(path, "model")
    return StoredModel(
        about["algorithm"],
        tuple(about["input_shape"]),
        about["classes"],
        about["preprocessing"],
        Settings.read(about["settings"]),
        under("network.", tensors),
        under("encoder.", tensors),
    )


def _for_prediction(encoder: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in encoder.items() if name != "points"}  # only training redraws


def _from_domainbed(path: Path) -> StoredModel:
    saved = read_torch_file(path)
    try:
        name, state = saved["args"]["algorithm"], saved["model_dict"]
        shape, classes = tuple(saved["model_input_shape"]), int(saved["model_num_classes"])
        if name not in ALGORITHMS:
            raise DaermError(f"{path} holds a {name} model. Only these open here: {', '.join(ALGORITHMS)}.")
        hparams = dict(saved["model_hparams"])
        if "network.centring.mean" not in state:
            hparams["centred_scale"] = None  # the hparams may not say, and then the default would
        settings = _pickled_settings(hparams, name, shape)
        about: dict[str, Any] = {}
        if issubclass(ALGORITHMS[name], DAERM):
            status = read_status(state["_extra_state"])
            if not status.pretrained:
                raise DaermError(f"{path} was saved before pretraining ended. Train it for more steps.")
            about, network = status.about, under("average." if settings.weight_average else "network.", state)
        else:
            network = {key: tensor for key, tensor in state.items() if key.startswith(("featurizer.", "classifier."))}
        names = about.get("classes") or [str(number) for number in range(classes)]
        preprocessing = about.get("preprocessing") or _usual_preprocessing(shape, saved["args"]["dataset"])
        return StoredModel(
            name, shape, names, preprocessing, settings, network, _for_prediction(under("encoder.", state))
        )
    except DaermError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise DaermError(
            f"{path} is not a model.pkl from DomainBed's train script ({error!r}). Give one that is."
        ) from error


def _pickled_settings(hparams: dict[str, Any], algorithm: str, shape: tuple[int, ...]) -> Settings:
    ours = {name: value for name, value in hparams.items() if name in DECLARED and name not in names_in(LOOP)}
    small = is_small(shape) and not hparams.get("backbone")
    if not is_small(shape) and not hparams.get("backbone"):
        if hparams.get("vit"):
            raise DaermError(
                "This model's backbone comes from torch.hub, which needs the network. Reload it in DomainBed."
            )
        # timm's ResNets have the layers and names of torchvision's.
        ours["backbone"] = "resnet18" if hparams.get("resnet18") and not hparams.get("resnet50_augmix") else "resnet50"
    return Settings.read(ours, algorithm, small)


def _usual_preprocessing(shape: tuple[int, ...], dataset: str) -> dict[str, Any] | None:
    if dataset == "RotatedDigits" and len(shape) == 1:
        return {"image": (1, 28, 28), "pooled": True}
    return {"image": shape} if len(shape) == 3 and shape[0] in (1, 3) else None
