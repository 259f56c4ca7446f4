"""Every public name has a docstring that names its arguments, and its examples run."""

import doctest
import importlib
import inspect

import pytest
import torch

import fp8train

PACKAGES = ["", ".recipes", ".kernels", ".formats", ".checkpoint", ".health", ".optim"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (importlib.import_module(f"fp8train{package}") for package in PACKAGES)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_help_names_the_arguments_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = PUBLIC[name]
    text = value.__doc__
    if inspect.isfunction(value):
        assert [one for one in inspect.signature(value).parameters if one not in text] == []
    assert text and ("Example" in text or inspect.isclass(value))
    runner = doctest.DocTestRunner()
    names = {"torch": torch, "fp8train": fp8train}
    for test in doctest.DocTestFinder().find(value, name, globs=names):
        assert runner.run(test).failed == 0
