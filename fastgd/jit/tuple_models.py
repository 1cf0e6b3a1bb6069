"""Data models that pass a named tuple to a compiled function as one argument."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import models, register_model


class AggregateTuple(types.NamedTuple):
    """The type of a named tuple that calls pass as one LLVM value.

    Numba passes each scalar in a tuple or an array as a separate argument. For nested tuples of
    arrays, that code is most of what it generates.
    """


@register_model(AggregateTuple)
class _AggregateModel(models.TupleModel):
    """Represents an `AggregateTuple` argument as a struct. The method names are Numba's."""

    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    def from_argument(self, builder: Any, value: Any) -> Any:
        return value


class FormulaReference(NamedTuple):
    """A packed formula that calls pass as a pointer to its settings."""

    formula: Any


class ReferenceTuple(types.NamedTuple):
    """The type of a `FormulaReference`."""


@register_model(ReferenceTuple)
class _ReferenceModel(models.TupleModel):
    """Represents a `ReferenceTuple` argument as a pointer. The method names are Numba's."""

    def get_argument_type(self) -> Any:
        return cgutils.voidptr_t

    def as_argument(self, builder: Any, value: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, value), cgutils.voidptr_t)

    def from_argument(self, builder: Any, value: Any) -> Any:
        return builder.load(builder.bitcast(value, self.get_value_type().as_pointer()))
