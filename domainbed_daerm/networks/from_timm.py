"""timm's models: by timm's name for them, or from a publisher's folder (`local-dir:`) or repository (`hf-hub:`).

timm takes a second to import, which small networks should not pay, so each function imports it.
"""

import inspect
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..core.errors import DaermError, warn
from ..core.seeding import seeded
from .checkpoints import Checkpoint, State, file_and_place
from .published import IMAGENET, Published, Statistics, cause_of, downloaded

FOLDER = "local-dir:"
HUB = "hf-hub:"
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")  # the names under which timm publishes
# timm gives these arguments only when it loads weights, and a stored model is built without.
_ARGUMENTS_OF_PRETRAINED = {"fbnetc_100": {"bn_eps": 1e-3}}


def look_up(name: str, weights: str | None) -> Published | None:
    """What the publisher's config.json says, or None if timm's name for the model says it all."""
    if name.startswith((FOLDER, HUB)):
        return _described_in(_published_file(name, "config.json"))
    present_name = _present_name(name)
    beside = None if weights is None else _statistics_beside(file_and_place(weights)[0], present_name)
    if beside is None and statistics_of(present_name) != statistics_of(name):
        return Published(*statistics_of(present_name))
    return beside


def statistics_of(name: str) -> Statistics:
    """The mean and standard deviation that timm lists under this name. `look_up` finds those of an older name."""
    config = _timms_config(name)
    if config is None:
        return IMAGENET
    return tuple(config.mean), tuple(config.std)


def weights_file(name: str, weights: str | None) -> str | None:
    """The file that the model is loaded from, or None if timm downloads its weights by their name."""
    if weights is None and name.startswith((FOLDER, HUB)):
        return str(_published_file(name, *_WEIGHTS_FILES))
    return weights


def create(
    name: str, shape: tuple[int, ...], published: Published | None, weights: str | None, with_weights: bool
) -> nn.Module:
    """The model without its classifier, for inputs of `shape`.

    Parameters
    ----------
    name, weights
        The settings `backbone` and `backbone_weights`.
    shape
        (channels, height, width).
    published
        What `look_up` gave.
    with_weights
        If false, the weights are random, and no file is read.
    """
    build = _builder(name, shape, published)
    if not with_weights:
        return build(None)
    weights = weights_file(name, weights)
    if weights is not None:
        return _from_checkpoint(Checkpoint(weights), build, name)
    try:
        return build(None, download=True)
    except Exception as error:  # timm passes on whatever its download raised
        raise DaermError(
            f"Cannot load the weights of backbone={name!r} ({cause_of(error)}). "
            "Without internet, download them elsewhere and set `backbone_weights` to the file."
        ) from error


def _present_name(name: str) -> str:
    """timm still builds a model by an older name, such as `xception`, but has its configuration under this one."""
    import timm

    architecture, _, tag = name.partition(".")
    renamed = timm.models.get_deprecated_models().get(architecture)
    if renamed is None:
        return name
    return renamed if "." in renamed or not tag else f"{renamed}.{tag}"


def _timms_config(architecture: str) -> Any:
    import timm

    try:
        if not timm.is_model(architecture):
            raise RuntimeError("no such model")
        return timm.models.get_pretrained_cfg(architecture)
    except RuntimeError as error:
        raise DaermError(
            f"backbone={architecture!r} is not a timm model ({error}). Use a name from timm.list_pretrained(), "
            f"such as 'resnet50.a1_in1k', or put {HUB}, {FOLDER} or transformers: before a repository or folder."
        ) from error


def _builder(name: str, shape: tuple[int, ...], published: Published | None) -> Callable[..., nn.Module]:
    """A function that builds the model, and has timm fit a state dict to its channels and image size."""
    import timm

    architecture = name
    arguments: dict[str, Any] = {}
    overlay: dict[str, Any] = {}
    if published is not None and published.architecture is not None:
        architecture = published.architecture
        # A config describes the layers. It has no say in create_model's own parameters, some of which name files.
        reserved = inspect.signature(timm.create_model).parameters
        arguments = {key: value for key, value in published.arguments.items() if key not in reserved}
        if published.input_size is not None:
            overlay["input_size"] = published.input_size

    architecture = _present_name(architecture)
    config = _timms_config(architecture)
    arguments = _ARGUMENTS_OF_PRETRAINED.get(architecture.partition(".")[0], {}) | arguments
    arguments.update(num_classes=0, in_chans=shape[0])
    if config is not None and config.fixed_input_size:
        arguments["img_size"] = shape[1:]

    def build(state: State | None, download: bool = False) -> nn.Module:
        source = {} if state is None else {"state_dict": dict(state), "custom_load": False}
        pretrained = download or state is not None
        return timm.create_model(architecture, pretrained, pretrained_cfg_overlay=overlay | source, **arguments)

    return build


def _from_checkpoint(checkpoint: Checkpoint, build: Callable[..., nn.Module], name: str) -> nn.Module:
    """Try the place where a checkpoint usually has its network, and search the file only if that does not fit."""
    place = checkpoint.usual_place()
    try:
        with _without_timms_warnings():
            model = _loaded(build, checkpoint.at(place))
    except _Misfit as misfit:
        with seeded(0):
            empty_model = build(None)
            # Another publisher's naming may have fewer tensors than timm's, but not fewer than half.
            least_tensors = len(list(empty_model.parameters())) // 2
            found = checkpoint.only_fitting_place(partial(_fits, build, empty_model), least_tensors)
        if found is None:
            raise DaermError(
                f"{checkpoint.path} does not hold the weights of {name}: {misfit}. "
                "Use that model's file, with timm's layer names."
            ) from misfit
        return _loaded(build, checkpoint.at(found))
    checkpoint.warn_of_alternatives(place)
    return model


@contextmanager
def _without_timms_warnings() -> Iterator[None]:
    """At a wrong place, timm would list every key as unexpected, though the right place is tried next."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _Misfit(Exception):
    """A state dict is not one of this model."""


def _loaded(build: Callable[..., nn.Module], state: State) -> nn.Module:
    try:
        model = build(state)
    except MemoryError:
        raise
    except Exception as error:  # timm's converters raise many types on names that they do not expect
        raise _Misfit(cause_of(error)) from error
    _check_same_layers(model, state)
    return model


def _fits(build: Callable[..., nn.Module], empty_model: nn.Module, state: State) -> bool:
    try:
        _check_same_layers(empty_model, state)  # this is quick, and rules out nearly every place
        _loaded(build, state)  # this checks the shapes too
    except _Misfit:
        return False
    return True


def _check_same_layers(model: Any, state: State) -> None:
    """timm loads leniently once the classifier is cut off, which could leave layers untrained in silence."""
    # timm renames the layers of a model's first publisher, and drops those that only pretraining used.
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    if convert is not None:
        try:
            state = convert(dict(state), model)
        except Exception as error:
            raise _Misfit(cause_of(error)) from error

    classifier = model.pretrained_cfg.get("classifier") or ()
    head = (classifier,) if isinstance(classifier, str) else tuple(classifier)
    missing = dict(model.named_parameters()).keys() - state.keys()
    left_over = {key for key in state.keys() - model.state_dict().keys() if not key.startswith(head)}
    if missing or left_over:
        example = min(missing | left_over)
        raise _Misfit(f"{len(missing)} tensors are missing and {len(left_over)} left over, such as {example!r}")


def _published_file(name: str, *file_names: str) -> Path:
    """The first of these files that the folder or repository has. A repository's is downloaded."""
    if name.startswith(FOLDER):
        folder = Path(name.removeprefix(FOLDER)).expanduser()
        for file_name in file_names:
            if (folder / file_name).is_file():
                return folder / file_name
        raise DaermError(
            f"backbone={name!r}: {folder} has no {' or '.join(file_names)}. Give a folder that timm saved."
        )
    return downloaded(name.removeprefix(HUB), *file_names)


def _read_config(file: Path) -> dict[str, Any] | None:
    """The content of a config.json, or None if it is not one of timm's."""
    try:
        config = json.loads(file.read_bytes())
    except ValueError:
        return None
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        return None
    # timm's first format had the entries of `pretrained_cfg` at the top.
    return {**config, **config.get("pretrained_cfg", {}), "architecture": config["architecture"]}


def _described_in(file: Path) -> Published:
    config = _read_config(file)
    if config is None:
        raise DaermError(
            f"{file} is not the config of a timm model, since it has no `architecture`. "
            "For a model of the transformers library, write the backbone as transformers:NAME_OR_FOLDER."
        )
    usual_mean, usual_std = statistics_of(_present_name(config["architecture"]))
    table = {
        "mean": config.get("mean", usual_mean),
        "std": config.get("std", usual_std),
        "architecture": config["architecture"],
        "arguments": config.get("model_args") or {},
        "input_size": config.get("input_size"),
    }
    return Published.from_table(table, str(file))


def _statistics_beside(weights_file: Path, name: str) -> Published | None:
    """The statistics in a config.json beside the weights, if they are not those of timm's name."""
    file = weights_file.with_name("config.json")
    config = _read_config(file) if file.is_file() else None
    if config is None or "mean" not in config or "std" not in config:
        return None
    published = Published.from_table({"mean": config["mean"], "std": config["std"]}, str(file))
    if published.statistics == statistics_of(name):
        return None
    # A name may end in a tag for its weights, as resnet50.a1_in1k does.
    if config["architecture"].partition(".")[0] != name.partition(".")[0]:
        warn(
            f"{file} gives other statistics than timm's for {name}, but it describes {config['architecture']}, so "
            "it is not used. If it belongs to these weights, name that model in `backbone`."
        )
        return None
    return published
