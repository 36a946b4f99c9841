from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import write_notebook
from papermill import inspect_notebook

from ood import parameters
from ood.errors import UserError
from ood.parameters import check_parameters, convert_parameters, is_divisible
from ood.runs.notebook import list_chapters, open_notebook

RELEASED_TYPES = """
Activation Architectures Backbones Batch Channels Classes Count Counts Dataset Description Descriptions Digit Distance
Filters Folder ImageSet ImageSets Injections Name OtherDescriptions OtherFilters OtherSets OtherVariants Points Poolings
Rate Repeats ResNetName Seed Seeds Shape Shapes Share Side Steps Tests Tuning Variants Width Widths
"""


def convert_value(annotation, value):
    return convert_parameters({"x": value}, {"x": annotation})["x"]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        *(
            ("Widths", text, [8, 32])
            for text in ["8,32", "[8, 32]", "[8,32]", "8 32", "(8, 32,)", ["8", "32"]]
        ),
        *(("Widths", value, [3]) for value in ["3", 3, np.int64(3), torch.tensor(3), {3}]),
        *(
            ("Seeds", value, [0, 1, 2])
            for value in [
                "0-2",
                "0–2",
                "0..2",
                "0-1,2",
                ["0", "1-2"],
                range(3),
                np.arange(3),
                torch.arange(3),
            ]
        ),
        *(("Widths", text, [1, 500]) for text in ["1, 500", "[1 500]", "[1,500]"]),
        ("Widths", "8 128", [8, 128]),  # 8128 is not a valid width
        *(("list[Name]", value, []) for value in ["[]", "", "null", "~", None]),
        ("Widths", "8,128", [8, 128]),  # 8128 is not a valid width
        ("Counts", "1,10,100", [1, 10, 100]),
        ("Injections", "1-2, 1e3, full", [1, 2, 1000, "full"]),
        ("list[int]", "-1,2", [-1, 2]),
        ("list[str]", "['a, b', \"0-2\"]", ["a, b", "0-2"]),
        ("list[str]", "New York, Oslo", ["New York", "Oslo"]),
        ("list[float]", "1e-3, 2", [0.001, 2.0]),
        ("list[int] | None", "1,2", [1, 2]),
        ("int | None", "null", None),
        ("ImageSets", "svhn, ~/My Photos (2):0-4", ["svhn", "~/My Photos (2):0-4"]),
        ("list[ImageSet]", "~/Bob's Photos", ["~/Bob's Photos"]),
        ("Folder", Path("a b"), "a b"),
        ("float", "1e-3", 0.001),
        ("float", "1.000", 1.0),
        ("bool", "false", False),
        ("bool", "True", True),
        ("Count", "010", 10),
        ("Count", "1e3", 1000),
        ("str", "no", "no"),
    ],
)
def test_value_is_converted_to_its_declared_type(annotation, value, expected):
    assert repr(convert_value(annotation, value)) == repr(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"botlenecks": "8"}, "Did you mean 'bottlenecks'"),
        ({"bottlenecks": "8,x"}, "'bottlenecks' cannot be 'x'.*integer"),
        ({"bottlenecks": "0"}, "greater than or equal to 1"),
        ({"bottlenecks": "99999"}, "less than or equal to 4096"),
        *(({"bottlenecks": value}, "thousands separator") for value in ["1,024", "[1,024]", ["1", "024"]]),
        ({"bottlenecks": "1,500"}, r"Write 1500 .* or the list as \[1, 500\]"),
        *(({"bottlenecks": text}, "Write 1500") for text in ["8, 1,500", "1 500", "8,1\u202f500"]),
        ({"bottlenecks": "[]"}, "at least 1 item"),
        ({"digits": "3,3"}, "lists 3 twice"),
        ({"digits": "12"}, "mnist5k has no class 12"),
        *(({"max_epochs": value}, "integer") for value in ["2.5", "true", "1.000", "1,000", ""]),
        ({"max_epochs": True}, "not a boolean"),
        ({"seeds": "-1"}, "greater than or equal to 0"),
        ({"seeds": "4-0"}, "ascending"),
        ({"seeds": "0-3,2-5"}, "lists 2 twice"),
        *(({"seeds": value}, "at most 10,000") for value in ["0-999999", f"0-{10**30}", range(10**12)]),
        ({"with_dense": "maybe"}, "boolean"),
        ({"activation": "tanh"}, "'linear' or 'relu'"),
        ({"dataset": "mnsit"}, "Did you mean 'mnist'"),
    ],
)
def test_invalid_value_raises_user_error_with_the_cause(changes, message):
    with pytest.raises(UserError, match=message):
        open_notebook("autoencoder").values("quick", changes)


def test_name_that_looks_like_a_formula_is_refused():
    with pytest.raises(UserError, match="Use letters"):
        convert_value("ImageSets", "=1+1")


def test_released_type_names_are_importable():
    assert not set(RELEASED_TYPES.split()) - set(vars(parameters))


def test_rules_do_not_depend_on_the_alias_name():
    type Sizes = parameters.Widths
    namespace = {"Sizes": Sizes, "Source": parameters.Dataset, "Labels": parameters.Classes}
    namespace["__annotations__"] = {"sizes": "Sizes", "labels": "Labels", "source": "Source"}
    namespace |= {"sizes": "8,32", "labels": "0-1", "source": "mnist5k"}
    check_parameters(namespace)
    assert (namespace["sizes"], namespace["labels"]) == ([8, 32], [0, 1])
    for changes, message in [({"sizes": "8,8"}, "twice"), ({"labels": "12"}, "no class 12")]:
        with pytest.raises(UserError, match=message):
            check_parameters(namespace | changes)


def test_only_lists_of_separate_jobs_are_divisible():
    annotations = ["Seeds", "list[int]", "Seed", "ImageSets", "Annotated[Poolings, 0]"]
    assert list(map(is_divisible, annotations)) == [True, True, False, False, False]


@pytest.mark.parametrize("name", ["unknown", "validation"])
def test_overlapping_class_ranges_are_refused(name):
    with pytest.raises(UserError, match=rf"known='mnist5k:0-3' and {name}='mnist5k:2-5'.*classes 2, 3\.$"):
        open_notebook("layer_ensembles").values("quick", {"known": "mnist5k:0-3", name: "mnist5k:2-5"})


def test_changes_override_the_profile_which_overrides_the_defaults():
    values = open_notebook("autoencoder").values("study", {"digits": "3"})
    assert (values["digits"], values["dataset"], values["patience"]) == ([3], "mnist", 20)


@pytest.mark.parametrize("name", list_chapters())
def test_papermill_sees_every_parameter_and_every_profile_is_valid(name):
    notebook = open_notebook(name)
    assert list(inspect_notebook(notebook.path)) == [*notebook.parameters, "profile", "output_directory"]
    assert all(parameter.meaning for parameter in notebook.parameters.values())
    assert [profile for profile in notebook.profiles if notebook.values(profile)] == [
        "quick",
        "study",
        "paper",
    ]


def test_types_are_inferred_from_unannotated_defaults():
    source = "rate = 0.1  # r = 1 / t\nsizes = [1]\nflag = True\nshape = (1, 2)\nrates = {'a': 0.1}"
    changes = {"rate": "1e-3", "sizes": "2,3", "flag": "false", "shape": "3,4", "rates": {"b": "2"}}
    expected = {"rate": 0.001, "sizes": [2, 3], "flag": False, "shape": (3, 4), "rates": {"b": 2.0}}
    assert open_notebook(write_notebook("own.ipynb", source)).values("quick", changes) == expected


def test_derived_parameter_is_refused():
    with pytest.raises(UserError, match=r"literal.*b = 2 \* a"):
        open_notebook(write_notebook("own.ipynb", "a = 1\nb = 2 * a"))
