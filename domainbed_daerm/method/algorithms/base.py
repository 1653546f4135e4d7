"""The interface between an algorithm and the code that trains, scores and stores it."""

import dataclasses
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ...core.errors import DaermError
from ...data.feeding.plans import Batch
from ...data.feeding.support import Support
from ...networks.backbones import with_backbone_config
from ...networks.classifiers import Classifier
from ...networks.stepper import Stepper
from ...settings.declared import DECLARED, Settings
from ...storage.status import Status
from ...storage.upgrades.settings import upgraded_hparams
from ...storage.upgrades.states import upgrade_state
from ..driver import Driver
from ..losses import Losses
from ..predictor import Predictor
from .declarations import Declarations


class _FinishedAfterInit(ABCMeta):
    """Calls `finish_building` after the constructors of all subclasses, any of which may have changed the network."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        algorithm = super().__call__(*args, **kwargs)
        algorithm.finish_building()
        return algorithm


class Algorithm(Declarations, nn.Module, metaclass=_FinishedAfterInit):
    """A driver builds an algorithm, moves it to its device and calls `start`. Then it calls `step` and `adapt`."""

    network: Classifier
    status: Status  # it travels in the state dict

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]):
        nn.Module.__init__(self)  # not through super(), since the next class may be DomainBed's Algorithm
        if num_domains < 1:
            raise DaermError("There is no training domain. Hold out fewer domains.")
        self.input_shape = tuple(input_shape)
        self.num_classes = num_classes
        self.num_domains = num_domains

        hparams = upgraded_hparams(hparams)  # they may come from a model.pkl
        pretrained = self.is_pretrained_on(input_shape, hparams)
        values = self.default_hparams(pretrained) | dict(hparams)
        own_values = {
            name: setting.checked(name, values[name])
            for name, setting in self.declared().items()
            if setting != DECLARED.get(name)
        }
        self.settings = with_backbone_config(Settings.read(values))
        self.hparams = {**hparams, **own_values} if own_values else hparams

    @abstractmethod
    def finish_building(self) -> None:
        """Make whatever mirrors the network, which is final by now."""

    @abstractmethod
    def start(self, driver: Driver) -> None:
        """Meet the training domains. Unless a loaded state says that it is done, this runs the first phase."""

    @abstractmethod
    def step(self, batch: Batch) -> Losses:
        """Take one step of the main phase."""

    @abstractmethod
    def adapt(self, unlabelled: Support) -> Callable[[Tensor], Tensor]:
        """The function from inputs to logits for the domain of `unlabelled`. This is the only way to predictions."""

    @abstractmethod
    def condition(self, unlabelled: Support) -> Predictor:
        """The first part of adapting: the network with this domain's prototype, before any calibration."""

    @abstractmethod
    def unadapted(self) -> Predictor:
        """The control: what the same weights predict for a domain that they have seen nothing of."""

    @property
    @abstractmethod
    def stepper(self) -> Stepper:
        """The optimisers of the main phase, whose state a checkpoint holds."""

    def all_hparams(self) -> dict[str, Any]:
        """The value of every setting, for the records."""
        own_values = {name: self.hparams[name] for name in self.declared() if name not in DECLARED}
        return dataclasses.asdict(self.settings) | own_values

    def get_extra_state(self) -> Tensor:
        """torch puts this into the state dict."""
        return self.status.as_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        """torch calls this when it loads a state dict."""
        self.status = Status.from_tensor(state)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # DomainBed's users load a model.pkl by themselves, so this is where its state is opened.
        upgrade_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
