"""A model's metadata about its target, weight and offset, and column selection by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class InputSpec(NamedTuple):
    """The fields of `Result` that supply defaults for, and validate, the inputs of later calls."""

    requires_offset: bool = False
    target_names: tuple[str, ...] = ()
    weight_name: str | None = None

    def merge(self, other_spec: InputSpec) -> InputSpec:
        """Return the union of `self` and `other_spec`. Names in `self` take precedence."""
        return InputSpec(
            self.requires_offset or other_spec.requires_offset,
            self.target_names or other_spec.target_names,
            self.weight_name or other_spec.weight_name,
        )

    def check_offset(self, offset: Any) -> None:
        """Raise ValueError if `offset` is omitted although the model requires one."""
        if offset is None and self.requires_offset:
            raise ValueError(
                "the model is fitted with an offset, but offset is None: pass offset= "
                "(0 for none). For chunks and validation data, pass (X, y, sample_weight, offset)"
            )


def get_column_labels(frame: Any) -> dict[str, Any]:
    """Map `str(label)` to `label` for each column of `frame`.

    Return an empty dict if `frame` is not a data frame or has duplicate column names.
    """
    frame_type = frame.__class__
    if not hasattr(frame_type, "columns"):
        return {}
    labels = list(frame.column_names if hasattr(frame_type, "column_names") else frame.columns)
    labels_by_name = {str(label): label for label in labels}
    return labels_by_name if len(labels_by_name) == len(labels) else {}


def select_columns(frame: Any, column_names: Sequence[str]) -> Any:
    """Return the columns `column_names` of `frame`.

    Return `frame` unchanged if it is not a data frame or lacks any of `column_names`.
    """
    labels_by_name = get_column_labels(frame) if len(column_names) > 1 else {}
    if (
        not labels_by_name
        or list(labels_by_name) == list(column_names)
        or not labels_by_name.keys() >= set(column_names)
    ):
        return frame
    selected_labels = [labels_by_name[name] for name in column_names]
    return (
        frame.select(selected_labels)
        if hasattr(frame.__class__, "select")
        else frame[selected_labels]
    )
