"""Imports go one way, also within functions, and others' private names stay in `_compat`."""

import ast
import importlib
import re
import subprocess
import sys

import pytest

import tensorway as tw
from support import ROOT

LAYERS = [
    "tensorway_startup",
    "tensorway._native",
    "tensorway._errors",
    "tensorway._runtime.weak",
    "tensorway._compat",
    "tensorway._devices.placement",
    "tensorway._runtime",
    "tensorway._stats",
    "tensorway._devices",
    "tensorway._values",
    "tensorway._plan",
    "tensorway._objects",
    "tensorway._reading",
    "tensorway._ref",
    "tensorway._transfer",
    "tensorway._merge",
    "tensorway._sync",
    "tensorway._store",
    "tensorway._collective",
    "tensorway",
    "tensorway.vllm",
    "tensorway.torch",
    "tensorway.verl",
    "tensorway.ray",
    "tensorway.transfer_queue",
    "tensorway.cli._common",
    "tensorway.cli._demo",
    "tensorway.cli._doctor",
    "tensorway.cli._status",
    "tensorway.cli._run",
    "tensorway_bench",
    "tensorway.cli",
    "tensorway.__main__",
]
"""A module belongs to the longest name that it starts with, and imports only from those above."""

PLUG_IN = "tensorway.ray._store", "tensorway.transfer_queue"
"""TransferQueue looks for no plug-ins, so a hook in each Ray worker loads ours when it is used."""

MODULES = {
    ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in (ROOT / "python").glob("**/*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports(module):
    """The full name of everything that a module imports, anywhere in it."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(name):
    return max((each for each in LAYERS if f"{name}.".startswith(f"{each}.")), key=len)


def test_every_top_level_module_has_a_layer():
    assert [module for module in MODULES if layer(module) == "tensorway"] == ["tensorway"]
    assert set(LAYERS) <= set(MODULES)


def test_imports_follow_the_order_of_the_layers():
    wrong_way = {
        (module, name)
        for module in MODULES
        for name in imports(module)
        if name.startswith("tensorway") and LAYERS.index(layer(name)) > LAYERS.index(layer(module))
    }
    assert {each for each in wrong_way if layer(each[0]) != "tensorway_startup"} == {PLUG_IN}


def test_only_compat_imports_or_names_a_private_part_of_another_library():
    def is_private(name):
        library, *parts = name.partition("(")[0].split(".")
        is_theirs = library in ("ray", "torch", "tensordict", "transfer_queue", "verl", "vllm")
        return is_theirs and any(re.fullmatch(r"_[a-zA-Z]\w*", part) for part in parts)

    def names(module):
        yield from imports(module)
        nodes = ast.walk(ast.parse(MODULES[module].read_text()))
        yield from (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))

    ours = [each for each in MODULES if layer(each) not in ("tensorway._compat", "tensorway_bench")]
    assert [(module, name) for module in ours for name in names(module) if is_private(name)] == []


def test_importing_tensorway_imports_no_optional_library():
    program = "import sys, tensorway; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"ray", "tensordict", "torch", "tensorway_bench", "wrapt"} & set(loaded)


@pytest.mark.slow
def test_tensors_can_be_sent_by_a_process_that_has_used_torch_compile():
    program = (
        "import torch, tensorway as tw; ones = torch.compile(torch.ones, backend='eager')(2); "
        "print(tw.get(tw.put(ones)).tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1.0, 1.0]\n"


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        ("torch.tensors", "torch._utils", "_get_obj_state"),
        ("torch.jagged", "torch.nested._internal.nested_tensor", "_store_val_in_tensor"),
        ("torch.distributed", "torch._C._distributed_c10d", "Store"),
        ("transfer_queue", "transfer_queue.interface", "save_checkpoint"),
    ],
)
def test_a_missing_private_name_is_a_clear_error_on_import(monkeypatch, module, owner, name):
    loaded = importlib.import_module(f"tensorway._compat.{module}")
    monkeypatch.delattr(importlib.import_module(owner), name)
    with pytest.raises(tw.ConfigError, match=rf"does not support .* which lacks {owner}\.{name}"):
        importlib.reload(loaded)
