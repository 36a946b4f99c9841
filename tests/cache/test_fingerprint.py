import importlib
import os
import pkgutil
import re
import sys
import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from torch import nn

import ood
import ood.experiments
from ood.cache.fingerprint import UncacheableError, hash_code, hash_module_state, hash_value
from ood.cache.sources import Import, hash_sources
from ood.errors import UserError
from ood.experiments.autoencoder import run_autoencoder
from ood.scorers import KNN


@dataclass
class First:
    value: object


@dataclass
class Second:
    value: object


@dataclass(slots=True, frozen=True)
class Slotted:
    value: object


def make_linear(modify=lambda module: None):
    torch.manual_seed(0)
    module = nn.Linear(2, 2)
    modify(module)
    return module


def make_transformer(**options):
    torch.manual_seed(0)
    return timm.create_model("vit_tiny_patch16_224", img_size=16, depth=1, fc_norm=False, **options)


def make_multiplier(factor):
    return lambda x: factor * x


def make_cycle(item):
    items = [item]
    items.append(items)
    return items


def make_distinct_values():
    return [
        *(None, 0, False, 0.0, -0.0, "0", b"0", [0], (0,), {0}, frozenset({0}), [[0]], range(1), range(2)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(a=1, b=2), defaultdict(int), defaultdict(list)),
        *(frozendict(a=1, b=2), frozendict(a=1, b=3), MappingProxyType({"a": 1, "b": 2})),
        *(First(1), First(2), Second(1), Slotted(1), Slotted(2), make_cycle(1), make_cycle(2)),
        *(np.zeros(2), np.zeros(2, np.int64), np.zeros((1, 2)), np.zeros(0), np.float32(0), np.float64(0)),
        *(np.eye(2, k=1), np.eye(2, k=1).T, np.array(["a", 1], object), np.array(["a", 2], object)),
        *(np.ma.array([0.0, 0.0], mask=[0, 1]), np.ma.array([0.0, 0.0], mask=[1, 0])),
        *(torch.zeros(2), torch.zeros(2).double(), torch.zeros(2, requires_grad=True), torch.tensor(0.0)),
        *(torch.zeros(2).bfloat16(), torch.ones(2).bfloat16(), torch.zeros(2).half(), torch.zeros(0)),
        *(torch.eye(2)[:1, 0], torch.eye(2)[:1, 1], torch.float16, torch.bfloat16, torch.device("cpu")),
        *(pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}), pd.DataFrame({"a": [1]}, index=["x"])),
        *(KNN(1), KNN(2), KNN(1).fit(np.eye(3)), KNN(1).fit(2 * np.eye(3)), re.compile("a"), re.compile("b")),
        *(np.sin, np.cos, np.mean, np.median, torch.relu, torch.tanh, partial(round, ndigits=1), round),
        *(lambda x: x + 1, lambda x: x + 2, lambda x=1: x, lambda x=2: x),
        *(make_multiplier(1), make_multiplier(2)),
        make_linear(),
        make_linear(nn.Module.eval),
        make_linear(nn.Module.bfloat16),
        make_linear(lambda module: module.requires_grad_(False)),
        make_linear(lambda module: nn.init.zeros_(module.bias)),
        make_linear(lambda module: module(torch.ones(2)).sum().backward()),
        make_linear(lambda module: setattr(module, "scale", 2)),
        make_linear(lambda module: setattr(module, "scale", 3)),
        make_linear(lambda module: module.register_buffer("shift", torch.ones(1), persistent=False)),
        make_linear(lambda module: module.register_buffer("shift", torch.zeros(1), persistent=False)),
        make_linear(lambda module: module.register_forward_hook(lambda _, __, output: 2 * output)),
        make_linear(lambda module: module.register_forward_hook(lambda _, __, output: 3 * output)),
        make_linear(nn.utils.parametrizations.weight_norm),
        make_transformer(global_pool="token"),
        make_transformer(global_pool="avg"),
    ]


def test_digests_are_equal_exactly_for_equal_values():
    digests = [hash_value(value) for value in make_distinct_values()]
    assert [digests.index(digest) for digest in digests] == list(range(len(digests)))
    assert [hash_value(value) for value in make_distinct_values()] == digests


def test_digest_does_not_depend_on_shared_references_or_memory_layout():
    array = np.arange(6).reshape(2, 3)
    assert hash_value([array, array]) == hash_value([array.copy(), np.asfortranarray(array)])


@pytest.mark.parametrize(
    "wrap",
    [
        Path,
        First,
        Slotted,
        lambda path: frozendict(a=path),
        lambda path: path.parent,
        lambda path: f"local-dir:{path.parent}",
    ],
)
def test_digest_covers_file_contents(wrap):
    path = Path("weights/model.safetensors")
    path.parent.mkdir()
    digests = []
    for contents in (b"old", b"new", b"old"):
        path.write_bytes(contents)
        digests.append(hash_value(wrap(path)))
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize("value", [threading.Lock(), (x for x in [1]), torch.eye(2).to_sparse(), Path()])
def test_value_without_a_fingerprint_is_uncacheable(value):
    with pytest.raises(UncacheableError):
        hash_value(First([value]))


@pytest.fixture
def write_module(monkeypatch, tmp_path):
    """Write a user's module, with a modification time before the start of this process."""

    def write_source(path, source):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(source)
        os.utime(path, (0, 0))
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield write_source
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("path", "statement"),
    [
        ("own_model.py", "from own_model import get_width"),
        ("own_model.py", "lazy import own_model"),
        ("own_model.py", "__lazy_modules__ = ['own_model']\nimport own_model"),
        ("own_model.py", "def load():\n    import own_model"),
        ("own_namespace/model.py", "lazy from own_namespace import model"),
        ("own_namespace/nested/model.py", "lazy from own_namespace.nested.model import get_width"),
    ],
)
def test_code_digest_covers_imports_but_not_comments_or_docstrings(path, statement, write_module):
    write_module(path, "def get_width(): return 1")
    write_module("own_experiment.py", f"{statement}\ndef run(): pass")
    function = importlib.import_module("own_experiment").run
    imported_modules = set(sys.modules)
    original_digest = hash_code(function)
    write_module(path, '"""Module."""\ndef get_width():\n    """Function."""\n    return 1  # comment')
    assert hash_code(function) == original_digest
    write_module(path, "def get_width(): return 2")
    assert hash_code(function) != original_digest
    assert set(sys.modules) == imported_modules


def test_only_the_imported_name_is_followed_through_reexports(write_module):
    write_module("own_package/__init__.py", "from .model import fit\nfrom .figures import plot")
    write_module("own_package/model.py", "def fit(): pass")
    write_module("own_package/figures.py", "def plot(): pass")
    assert list(hash_sources([Import("own_package", "fit")])) == ["own_package", "own_package.model"]
    assert "own_package.figures" in hash_sources([Import("own_package")])


def test_code_digest_covers_a_reassigned_constant(write_module):
    write_module("own_experiment.py", "import torch\nWIDTH = 1\n@torch.no_grad()\ndef run(): return WIDTH")
    module = importlib.import_module("own_experiment")
    original_digest = hash_code(module.run)
    module.WIDTH = 2
    assert hash_code(module.run) != original_digest


STATEFUL_SOURCE = """
lazy from own_config import get_width
import own_config
OPTIONS, RATE = {"size": 1}, 1
class Defaults:
    depth = 1
def get_rate(): return RATE
def run(): return OPTIONS["size"], get_rate(), Defaults.depth, own_config.seed, get_width()
"""


@pytest.mark.parametrize(
    "statement",
    ["OPTIONS['size'] = 2", "RATE = 2", "Defaults.depth = 2", "own_config.seed = 2", "own_config.WIDTH = 2"],
)
def test_code_digest_covers_module_state_that_is_modified_at_run_time(statement, write_module):
    write_module("own_config.py", "seed = WIDTH = 1\ndef get_width(): return WIDTH")
    write_module("own_experiment.py", STATEFUL_SOURCE)
    module = importlib.import_module("own_experiment")
    original_digest, original_state = hash_code(module.run), hash_module_state(module.run)
    module.run()
    assert hash_code(module.run) == original_digest
    exec(statement, vars(module))
    assert hash_code(module.run) != original_digest
    assert any(original_state[name] != digest for name, digest in hash_module_state(module.run).items())


def test_source_edited_after_start_raises_user_error(write_module):
    write_module("own_experiment.py", "def run(): pass")
    function = importlib.import_module("own_experiment").run
    os.utime("own_experiment.py", (0, ood.IMPORTED_AT + 0.001))
    with pytest.raises(UserError, match="Restart the kernel"):
        hash_code(function)


def test_experiments_depend_on_models_but_not_on_presentation():
    experiments = pkgutil.walk_packages(ood.experiments.__path__, "ood.experiments.")
    modules = hash_sources(Import(experiment.name) for experiment in experiments)
    assert {"ood.scorers.mahalanobis", "ood.training", "ood.data.datasets"} <= set(modules)
    assert not [name for name in modules if not re.match(r"ood\b(?!\.(plots|cli|report|chapters)\b)", name)]


NOTEBOOK_SOURCE = """
from dataclasses import dataclass, field
import pandas as pd
import own_namespace.model
from torch import nn
OFFSET, rate = 1, 1

@dataclass
class Options:
    sizes: list = field(default_factory=list)
    rate: float = 0.1

class Network(nn.Module):
    def __init__(self):
        super().__init__()
    def forward(self, x):
        return x * 2

def add_offset(k):
    return [k + OFFSET for _ in {"a", "b"}]

def experiment(k):
    from own_namespace import helper
    return pd.DataFrame([add_offset(k), Network()(k), Options().rate, own_namespace.model.WIDTH])
"""


def hash_notebook_experiment(source, file_name="/tmp/ipykernel_1/1.py"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, file_name, "exec"), namespace)
    return hash_code(namespace["experiment"])


def test_notebook_function_digest_covers_what_it_uses_and_nothing_else(write_module):
    paths = ["own_namespace/model.py", "own_namespace/helper.py"]
    for path in paths:
        write_module(path, "WIDTH = 1")
    original_digest = hash_notebook_experiment(NOTEBOOK_SOURCE)
    assert hash_notebook_experiment(f"\n\n{NOTEBOOK_SOURCE}", "/tmp/ipykernel_2/7.py") == original_digest
    for old, new, is_relevant in [
        ("= 1, 1", "= 1, 2", False),
        ("def experiment(k):", 'def experiment(k):\n    """Docstring."""', False),
        ("= 1, 1", "= 2, 1", True),
        ("k + OFFSET", "k - OFFSET", True),
        ("x * 2", "x * 3", True),
        ("0.1", "0.2", True),
    ]:
        assert (hash_notebook_experiment(NOTEBOOK_SOURCE.replace(old, new)) != original_digest) == is_relevant
    for path in paths:
        write_module(path, "WIDTH = 2")
        assert hash_notebook_experiment(NOTEBOOK_SOURCE) != original_digest
        write_module(path, "WIDTH = 1")


def test_importing_the_experiments_reassigns_no_constant():
    """Otherwise a key would depend on which modules a process has imported."""
    names = [f"ood.experiments.{module.name}" for module in pkgutil.iter_modules(ood.experiments.__path__)]
    for name in hash_sources(map(Import, names)):
        importlib.import_module(name)
    assert all(map(str.isalnum, hash_sources(map(Import, names)).values()))


def test_reassigned_package_constant_changes_the_digest(monkeypatch):
    original = hash_code(run_autoencoder)
    with monkeypatch.context() as patch:
        patch.setattr("ood.models.autoencoder.LATENT_L1", 0.5)
        assert hash_code(run_autoencoder) != original
    assert hash_code(run_autoencoder) == original
