"""Whether a checkout is one that the plugin can extend. Forks keep the package's name, so the hook sees them too.

This reads the checkout's source and runs none of it, so the answer is there before anything has been changed.
"""

import ast
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import DaermError

# The names that each module must define, and for each the parameters that we rely on.
NEEDS: dict[str, dict[str, list[str]]] = {
    "lib.misc": {
        "split_dataset": ["dataset", "n"],
        "accuracy": ["network", "loader", "weights"],
    },
    "lib.fast_data_loader": {
        "InfiniteDataLoader": ["dataset", "weights", "batch_size", "num_workers"],
        "FastDataLoader": ["dataset"],
    },
    "networks": {"Featurizer": ["input_shape", "hparams"], "ResNet": []},
    "algorithms": {"ALGORITHMS": [], "Algorithm": [], "get_algorithm_class": []},
    "datasets": {"DATASETS": [], "MultipleDomainDataset": []},
    "hparams_registry": {"_hparams": ["algorithm", "dataset"]},
    "command_launchers": {"REGISTRY": []},
}


def misfit(reason: str) -> DaermError:
    """The error for a checkout that does not fit. `reason` is a clause, such as `why_unfit` gives."""
    return DaermError(
        f"This DomainBed checkout does not fit domainbed-daerm: {reason}. Prototypes could come from the wrong "
        "data, so its algorithms do not run here. Use an unmodified checkout (commit b93c22a is tested)."
    )


def imported_package() -> Path:
    """The folder of the `domainbed` package that this process has imported."""
    return Path(next(iter(sys.modules["domainbed"].__path__)))


@functools.cache
def why_unfit(package: Path) -> str | None:
    """Why the plugin cannot extend the `domainbed` package in this folder, as a clause. None means that it can."""
    for module, needs in NEEDS.items():
        tree = _parsed(package, module)
        if tree is None:
            return f"it has no domainbed.{module}"
        defined = _definitions(tree)
        has_star_import = "*" in defined  # which may bring any name
        for name, needed_parameters in needs.items():
            if name not in defined and not has_star_import:
                return f"domainbed.{module} has no {name}"
            parameters = defined.get(name)
            if parameters is not None and not parameters.issuperset(needed_parameters):
                return f"domainbed.{module}.{name} does not take {', '.join(needed_parameters)}"
    if "backbone" in words(package, "networks"):
        return "its networks have a `backbone` setting of their own"
    return None


@functools.cache
def words(package: Path, *modules: str) -> set[str]:
    """The string literals in these modules, among which are the names of the checkout's own settings."""
    return {word for module in modules for word in _words_of(package, module)}


@functools.cache
def _words_of(package: Path, module: str) -> set[str]:
    tree = _parsed(package, module)
    if tree is None:
        return set()
    constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return {constant for constant in constants if isinstance(constant, str)}


@functools.cache
def _parsed(package: Path, module: str) -> ast.Module | None:
    """The module's syntax tree, or None if it has no source that can be read."""
    stem = package.joinpath(*module.split("."))
    for file in (stem / "__init__.py", stem.with_suffix(".py")):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # DomainBed has invalid escape sequences, which are not our business
                return ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
    return None


def _definitions(tree: ast.Module) -> dict[str, set[str] | None]:
    """Each name at the top of a module, with the parameters that a call of it takes if the source shows them."""
    defined: dict[str, set[str] | None] = {}
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            defined[statement.name] = _parameters(statement)
        elif isinstance(statement, ast.ClassDef):
            defined[statement.name] = _constructor_parameters(statement)
        else:
            defined.update(dict.fromkeys(_bound_names(statement)))
    return defined


def _parameters(function: ast.FunctionDef) -> set[str]:
    return {parameter.arg for parameter in function.args.args + function.args.kwonlyargs}


def _constructor_parameters(definition: ast.ClassDef) -> set[str] | None:
    for member in definition.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            return _parameters(member)
    return None  # it inherits its constructor


def _bound_names(statement: ast.stmt) -> Iterator[str]:
    """The names that a statement imports or assigns."""
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


# Finds the user's DomainBed checkout.


def find_checkout() -> Path | None:
    """The folder that DOMAINBED_DIR names if that is set, and otherwise the current folder or ~/DomainBed.

    None means that no such folder holds DomainBed.
    """
    named = os.environ.get("DOMAINBED_DIR")
    places = [named] if named else [".", "~/DomainBed"]
    for place in places:
        folder = Path(place).expanduser().absolute()
        if (folder / "domainbed" / "algorithms.py").is_file():
            return folder
    return None
