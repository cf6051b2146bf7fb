"""What is public must keep working, so it changes only on purpose: by adding to `public_api.txt`."""

import enum
import importlib
import inspect
import pkgutil

import torch

import hpex_hidet
from places import ROOT


def public_modules():
    names = [module.name for module in pkgutil.walk_packages(hpex_hidet.__path__, "hpex_hidet.")]
    return [importlib.import_module(name) for name in ["hpex_hidet", *names] if "._" not in name]


def signature(function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def describe(value):
    if inspect.ismodule(value):
        return ""
    if isinstance(value, enum.EnumType):
        return ": " + ", ".join(f"{member.name} = {member.value}" for member in value)
    if inspect.isclass(value) and issubclass(value, torch.autograd.Function):
        return ".apply" + signature(value.forward, skip=1)
    if inspect.isclass(value) and issubclass(value, Exception):
        return f": {value.__base__.__name__}"
    if inspect.isclass(value):
        methods = sorted(name for name in vars(value) if not name.startswith("_"))
        return signature(value) + (f" with {', '.join(methods)}" if methods else "")
    return signature(value) if callable(value) else f": {type(value).__name__}"


def public_api():
    return [
        f"{module.__name__}.{name}{describe(getattr(module, name))}"
        for module in public_modules()
        for name in module.__all__
    ]


def test_the_public_names_and_signatures_are_the_recorded_ones():
    assert public_api() == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_a_class_shares_its_modules_name_as_on_gaudi():
    from hpex_hidet.kernels.FusedSDPA import FusedSDPA

    assert hpex_hidet.kernels.FusedSDPA is FusedSDPA
