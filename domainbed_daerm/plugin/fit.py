"""Whether a checkout is one that the plugin can extend. Forks keep the package's name, so the hook sees them too.

This reads the checkout's source and runs none of it, so the answer is there before anything has been changed.
"""

import ast
import functools
import sys
import warnings
from pathlib import Path

from ..core.errors import DaermError

# What each module must define, with the parameters that we rely on.
NEEDS = {
    "lib.misc": {"split_dataset": "dataset n", "accuracy": "network loader weights"},
    "lib.fast_data_loader": {
        "InfiniteDataLoader": "dataset weights batch_size num_workers",
        "FastDataLoader": "dataset",
    },
    "networks": {"Featurizer": "input_shape hparams", "ResNet": ""},
    "algorithms": {"ALGORITHMS": "", "Algorithm": "", "get_algorithm_class": ""},
    "datasets": {"DATASETS": "", "MultipleDomainDataset": ""},
    "hparams_registry": {"_hparams": "algorithm dataset"},
    "command_launchers": {"REGISTRY": ""},
}


def misfit(reason: str) -> DaermError:
    return DaermError(
        f"This DomainBed checkout does not fit domainbed-daerm: {reason}. Prototypes could come from the wrong "
        "data, so its algorithms do not run here. Use an unmodified checkout (commit b93c22a is tested)."
    )


def imported_package() -> Path:
    return Path(next(iter(sys.modules["domainbed"].__path__)))


@functools.cache
def why_unfit(package: Path) -> str | None:
    for module, needs in NEEDS.items():
        if (tree := _parsed(package, module)) is None:
            return f"it has no domainbed.{module}"
        defined = _definitions(tree)
        for name, parameters in needs.items():
            if name not in defined and "*" not in defined:
                return f"domainbed.{module} has no {name}"
            if (found := defined.get(name)) is not None and not set(parameters.split()) <= found:
                return f"domainbed.{module}.{name} does not take {', '.join(parameters.split())}"
    return "its networks have a `backbone` setting of their own" if "backbone" in words(package, "networks") else None


@functools.cache
def words(package: Path, *modules: str) -> set[str]:
    """The strings in these modules, among which are the names of the checkout's own settings."""
    nodes = (node for module in modules if (tree := _parsed(package, module)) for node in ast.walk(tree))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


@functools.cache
def _parsed(package: Path, module: str) -> ast.Module | None:
    for file in (package / f"{module.replace('.', '/')}{end}" for end in ("/__init__.py", ".py")):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about its escape sequences, which are its own business
                return ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
    return None


def _definitions(tree: ast.Module) -> dict[str, set[str] | None]:
    """Each name at the top, with the parameters that a call of it takes, if the source shows them."""
    found: dict[str, set[str] | None] = {}
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            members = [node] if isinstance(node, ast.FunctionDef) else node.body
            calls = [f for f in members if isinstance(f, ast.FunctionDef) and f.name in (node.name, "__init__")]
            found[node.name] = {a.arg for a in (*calls[0].args.args, *calls[0].args.kwonlyargs)} if calls else None
        else:
            for inner in ast.walk(node):
                if isinstance(inner, ast.alias):
                    found[inner.asname or inner.name] = None
                elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                    found[inner.id] = None
    return found
