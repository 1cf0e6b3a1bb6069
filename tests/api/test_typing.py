"""Every parameter of the public API is annotated and documented, and the types match the code."""

import dataclasses
import inspect
import re
import typing

import pytest

import fastgd as fg
from fastgd import estimators, plot, types
from fastgd.api.compare import Comparison
from fastgd.api.fit_path import _UNSUPPORTED_SETTINGS
from fastgd.api.search.table import Search
from fastgd.inference import options
from fastgd.inference.summary import Summary
from fastgd.settings import ORDERS, Settings
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.selection import SOLVERS

# Parameters that are annotated `Any` because their type depends on the data or on the caller.
UNTYPED_PARAMETERS = {"Result.intercept", "DivergenceError.result", "Minimum.x", "Minimum.jac"}
# The methods of these classes are formulas that only the solvers call.
FORMULA_CLASSES = (fg.Optimizer, fg.losses.Loss, fg.penalties.Penalty)


def find_public_callables():
    """Return the exported functions and classes, and the classes' public methods, by name."""
    exported = [Comparison, Minimum, Search, Summary, fg.reference.fit, fg.reference.minimize]
    for module in fg, estimators, plot:
        exported += [getattr(module, name) for name in module.__all__]
    for module in fg.losses, fg.schedules, fg.stopping:
        exported += [
            cls
            for name, cls in inspect.getmembers(module, inspect.isclass)
            if cls.__module__ == module.__name__ and not name.startswith("_")
        ]
    exported.remove(fg.losses.Piecewise)  # Only the solvers construct it.
    callables = {}
    for value in filter(callable, exported):
        if value is not fg.ConvergenceWarning:  # It has the constructor of a built-in class.
            callables[f"{value.__module__}.{value.__qualname__}"] = value
        if inspect.isclass(value) and not issubclass(value, FORMULA_CLASSES):
            for name, method in inspect.getmembers(value, inspect.isfunction):
                if method.__module__.startswith("fastgd") and not name.startswith("_"):
                    callables[f"{method.__module__}.{method.__qualname__}"] = method
    return callables


def get_public_parameters(function):
    return [
        parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]


def find_documented_names(function):
    """Return the names that the docstring lists in its Args or Attributes section."""
    entries = re.findall(r"^    ([*\w]+(?:,\s+[*\w]+)*):", inspect.getdoc(function), re.MULTILINE)
    names = set(re.findall(r"\w+", " ".join(entries)))
    if "settings" in names:  # It stands for the keywords that `fit` documents.
        names |= find_documented_names(fg.fit)
    return names


CALLABLES = find_public_callables()


@pytest.mark.parametrize("name", CALLABLES)
def test_every_parameter_is_annotated(name):
    function = CALLABLES[name]
    for parameter in get_public_parameters(function):
        assert parameter.annotation is not parameter.empty, parameter.name
        is_variadic = parameter.kind is parameter.VAR_KEYWORD
        if (
            not is_variadic
            and f"{function.__qualname__}.{parameter.name}" not in UNTYPED_PARAMETERS
        ):
            assert parameter.annotation is not typing.Any, parameter.name
    if inspect.isfunction(function):
        assert inspect.signature(function).return_annotation is not inspect.Signature.empty


@pytest.mark.parametrize("name", CALLABLES)
def test_every_parameter_is_documented(name):
    function = CALLABLES[name]
    assert inspect.getdoc(function)
    parameter_names = {parameter.name for parameter in get_public_parameters(function)}
    assert not parameter_names - find_documented_names(function)


def test_keyword_types_list_the_fields_of_settings():
    field_names = {field.name for field in dataclasses.fields(Settings) if field.init}
    assert types.SearchKeywords.__optional_keys__ == field_names
    assert types.FitKeywords.__optional_keys__ == field_names - {"loss"}
    optimizer_only = types.TrainerKeywords.__optional_keys__ - types.ModelKeywords.__optional_keys__
    excluded_names = {"loss", *optimizer_only, *_UNSUPPORTED_SETTINGS}
    assert types.PathKeywords.__optional_keys__ == field_names - excluded_names


@pytest.mark.parametrize("function", [fg.fit, fg.compare, fg.search, fg.reference.fit])
def test_signature_shows_every_setting_with_its_default(function):
    parameters = inspect.signature(function).parameters
    for field in dataclasses.fields(Settings):
        assert not field.init or parameters[field.name].default == field.default


@pytest.mark.parametrize(
    ("alias", "expected"),
    [
        (types.LossName, fg.losses.LOSSES_BY_NAME),
        (types.SolverName, SOLVERS),
        (types.Order, ORDERS),
        (types.WeightType, options._WEIGHT_TYPES),
        (types.CovarianceType, options._COVARIANCE_TYPES),
    ],
)
def test_literal_lists_the_accepted_values(alias, expected):
    assert set(typing.get_args(alias.__value__)) == set(expected)


def test_every_alias_can_be_evaluated():
    for value in list(vars(types).values()):
        if isinstance(value, typing.TypeAliasType):
            assert value.__value__ is not None


def test_unknown_keyword_error_lists_the_valid_keywords():
    with pytest.raises(TypeError, match=r"fit takes no l3\. Its settings are .*l2, l1"):
        fg.fit([[1.0], [2.0]], [1.0, 2.0], l3=1)
