"""Our entries in DomainBed's hyperparameter registry."""

import functools
from types import ModuleType
from typing import Any

from ..method.settings import ADAPTIVE, BASELINE_OF, DECLARED, defaults, names_in
from ..storage import catalog
from .bridge import misfit

_SMALL_STAND_IN = "RotatedMNIST"  # DomainBed picks its search distributions by the dataset's name


def extend(module: ModuleType) -> None:
    original = getattr(module, "_hparams", None)
    if original is None:
        return  # our algorithms still fill in their own defaults

    @functools.wraps(original)
    def hparams(algorithm: str, dataset: str, *args: Any, **kwargs: Any) -> dict[str, tuple[Any, Any]]:
        entry = added.get(dataset)
        ours_and_small = dataset == "RotatedDigits" or (entry is not None and entry.small)
        # Asking for the baseline's entries is what makes the draws equal, one for one.
        entries = original(
            BASELINE_OF.get(algorithm, algorithm), _SMALL_STAND_IN if ours_and_small else dataset, *args, **kwargs
        )
        names = ["mlp_width", "mlp_depth", "mlp_dropout"] if ours_and_small else []
        names += ["digits_as_images"] if dataset == "RotatedDigits" else []
        values = {name: DECLARED[name].default for name in names}
        if algorithm in BASELINE_OF:
            if "lr" not in entries:
                raise misfit("its registry has no `lr`")
            small = entries["lr"][0] == DECLARED["lr"].metadata["small"]
            values |= {name: defaults(algorithm, small)[name] for name in names_in(ADAPTIVE)}
        return {**{name: (value, value) for name, value in values.items()}, **entries}

    added = catalog.entries()
    vars(module)["_hparams"] = hparams
