"""This environment has a newer JAX than any other, and JAX removes names without notice."""

import importlib
import pkgutil

import reslice


def test_every_module_of_the_sdk_can_be_imported():
    names = [module.name for module in pkgutil.walk_packages(reslice.__path__, "reslice.")]
    assert "reslice._trainer.accumulate" in names
    for name in names:
        if not name.endswith("__main__"):
            importlib.import_module(name)
