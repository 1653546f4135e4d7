"""Holds the package to docs/architecture.md, and the docs to the package."""

import ast
import graphlib
import importlib.util
import inspect
import re
import shlex

import pytest
from helpers import ROOT

import domainbed_daerm
from domainbed_daerm import DAERM, DaermError, DAERMPlus, DAMatch
from domainbed_daerm.cli import build_parser
from domainbed_daerm.data.text import read_config
from domainbed_daerm.model import Model
from domainbed_daerm.settings.declared import DECLARED, Settings
from domainbed_daerm.settings.job import Job
from domainbed_daerm.settings.validation import validated

PACKAGE = ROOT / "domainbed_daerm"
DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    "core",
    "settings",
    "networks",
    "storage",
    "data",
    "adapters",
    "algorithm",
    "paper",
    "variants",
    "evaluation",
    "model",
    "report",
    "launchers",
    "plugin",
    "training",
    "estimator",
    "comparing",
    "cli",
]


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_flow_one_way():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        names = [name.split(".") for name in imports_of(path)]
        assert layer == "plugin" or all(name[0] != "domainbed" for name in names), path
        if layer not in ("cli", "__init__", "__main__"):
            assert {name[1] for name in names if name[0] == PACKAGE.name} - {"__version__"} <= set(
                LAYERS[: LAYERS.index(layer) + 1]
            ), path


def test_no_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    imported = {
        module: {part for name in imports_of(path) for part in (name, name.rpartition(".")[0]) if part in modules}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) == len(modules)


def test_the_public_surface_is_the_documented_one():
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("## Public surface")[1].split("##")[0]
    for name in domainbed_daerm.__all__:
        assert callable(getattr(domainbed_daerm, name)) and f"`{name}" in section
    for command in re.findall(r"^    (\w+)", build_parser().format_help(), re.M):
        assert f"`{command}`" in section


def test_the_docstring_of_each_public_function_and_method_names_its_parameters():
    functions = [getattr(domainbed_daerm, name) for name in domainbed_daerm.__all__]
    functions += [Model.predict_proba, Model.adapt, Model.preprocess, Model.save]
    for function in filter(inspect.isfunction, functions):
        parameters = set(inspect.signature(function).parameters) - {"self"}
        assert parameters <= set(re.findall(r"\w+", function.__doc__)), function


def settings_rows(name):
    """The setting's row in its own table and, if its default varies, that in the table of defaults."""
    setting = DECLARED[name]
    defaults = [
        algorithm.default_hparams(pretrained, with_vector_defaults)[name]
        for pretrained, with_vector_defaults in ((True, False), (False, False), (False, True))
        for algorithm in (DAERM, DAERMPlus, DAMatch)
    ]
    shown = ["null" if value is None else str(value).lower() for value in defaults]
    varies = len(set(shown)) > 1
    default = "varies" if varies else shown[0]
    yield f"| `{name}` | {default} | {setting.in_words()} | {setting.meaning} | {setting.source} |"
    if varies:
        yield f"| `{name}` | {' | '.join(shown)} |"


def test_the_settings_page_follows_the_declarations():
    """After a change to a declaration, paste the row that this asks for."""
    lines = (ROOT / "docs/settings.md").read_text(encoding="utf-8").splitlines()
    assert [row for name in DECLARED for row in settings_rows(name) if row not in lines] == []


def anchors_of(page):
    """The anchors that GitHub gives a page's headings. A comment in a code block is no heading."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", DOCS, ids=lambda path: path.name)
def test_links_lead_somewhere_and_commands_parse(page):
    assert broken_links(page) == []
    text = page.read_text(encoding="utf-8")
    for command in re.findall(r"^daerm (.*)", re.sub(r"\\?\n +", " ", text), re.M):
        assert build_parser().parse_args(shlex.split(command, comments=True)).command


def test_the_link_check_finds_missing_files_and_anchors(tmp_path):
    page = tmp_path / "a.md"
    links = ["#using-fast-well", "a.md#using-fast-well", "#comment", "a.md#gone", "b.md"]
    page.write_text("# Using `fast`, well\n```\n# comment\n```\n" + " ".join(f"[x]({link})" for link in links))
    assert broken_links(page) == ["#comment", "a.md#gone", "b.md"]


def checked_recipe(config):
    """The job of a config file, with its settings checked as `daerm train` checks them."""
    job = Job.read({**config, "data": "x", "output_dir": "y"})
    Settings.read(validated(job.hparams, DECLARED, "setting"))
    return job


@pytest.mark.parametrize("name, lr, domains", [("lt_imagenet", 0.005, "60-69"), ("geo_yfcc", 0.04, "47-61")])
def test_the_large_scale_recipes_are_valid_jobs(name, lr, domains):
    job = checked_recipe(read_config(ROOT / f"sweeps/{name}.toml"))
    assert (job.hparams["lr"], job.hparams["proto_steps"], job.test_envs) == (lr, 1300, [domains])


@pytest.mark.parametrize("hparams, message", [({"lrr": -1}, "Unknown setting 'lrr'"), ({"lr": -1}, "lr must be")])
def test_the_recipe_check_refuses_bad_settings(hparams, message):
    with pytest.raises(DaermError, match=message):
        checked_recipe({"hparams": hparams})
