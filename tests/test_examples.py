"""Runs the examples in the docstrings of the package's public names."""

import doctest
import inspect

import pytest

import domainbed_daerm


def documented_parts(name):
    """The public object of this name and, for a class, its public methods and properties, inherited ones too."""
    public = getattr(domainbed_daerm, name)
    parts = {name: public}
    if inspect.isclass(public):
        for member_name, member in inspect.getmembers(public):
            function = member.fget if isinstance(member, property) else member
            is_ours = inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith(
                "domainbed_daerm"
            )
            if is_ours and not member_name.startswith("_"):
                parts[f"{name}.{member_name}"] = function
    return parts


def examples_of(name):
    """A doctest for each part that has examples. Each starts with no names, as a reader's session would."""
    parser = doctest.DocTestParser()
    tests = [
        parser.get_doctest(part.__doc__ or "", {"__name__": "example"}, label, None, 0)
        for label, part in documented_parts(name).items()
    ]
    return [test for test in tests if test.examples]


@pytest.mark.parametrize("name", domainbed_daerm.__all__)
def test_the_examples_give_what_they_show(name, request, tmp_path, monkeypatch):
    if name == "register":
        request.getfixturevalue("domainbed")
    assert name in [example.name for example in examples_of(name)]
    assert name in ("register", "Adapter") or "Parameters" in getattr(domainbed_daerm, name).__doc__
    for example in examples_of(name):
        folder = tmp_path / example.name
        folder.mkdir()
        monkeypatch.chdir(folder)
        report = []
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        result = runner.run(example, out=report.append)
        assert result.failed == 0, "".join(report)
