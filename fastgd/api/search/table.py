"""The result of `search`, and its text representation."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from fastgd.result import Result

type Row = dict[str, Any]

_RESULT_KEYS = ("score", "std", "seconds", "status")


class Ranking(list[Row]):
    """A dict for each candidate, best first, which `pandas.DataFrame` accepts directly.

    Each dict has the candidate's settings, its `score`, that score's `std` over the folds, the mean
    `seconds` of a fit, and a `status`: "ok", "not converged" or "diverged".
    """

    def __init__(self, rows: list[Row], metric: str) -> None:
        super().__init__(rows)
        self.metric = metric

    def __repr__(self) -> str:
        setting_names = dict.fromkeys(
            name for row in self for name in row if name not in _RESULT_KEYS
        )
        cells_by_header = {"rank": [str(rank) for rank in range(1, len(self) + 1)]}
        cells_by_header |= {
            name: [_format_value(row.get(name, "")) for row in self] for name in setting_names
        }
        cells_by_header[self.metric] = [f"{row['score']:#.6g}" for row in self]
        if any(row["std"] > 0 for row in self):
            cells_by_header["std"] = [f"{row['std']:.2g}" for row in self]
        cells_by_header["seconds"] = [f"{row['seconds']:.4f}" for row in self]
        cells_by_header[""] = [row["status"].removeprefix("ok") for row in self]
        column_cell_lists = [
            [header, *("-" if cell == "nan" else cell for cell in column_cells)]
            for header, column_cells in cells_by_header.items()
        ]
        padded_columns = [
            [cell.ljust(max(map(len, column))) for cell in column] for column in column_cell_lists
        ]
        return "\n".join("  ".join(line).rstrip() for line in zip(*padded_columns, strict=True))


Table = Ranking  # The name in pickles of release 0.1.0.


@dataclass(repr=False, eq=False)
class Search:
    """The result of a grid search.

    Attributes:
        best: The best candidate, refitted on all rows.
        table: One dict of settings and scores per candidate, best first.
    """

    best: Result
    table: Ranking

    @property
    def best_params(self) -> dict[str, Any]:
        """The grid point of the best candidate."""
        return self.params(self.table[0])

    @property
    def best_score(self) -> float:
        """The score of the best candidate."""
        return self.table[0]["score"]

    @property
    def metric(self) -> str:
        """The name of the scores' metric."""
        return self.table.metric

    @staticmethod
    def params(row: Row) -> dict[str, Any]:
        """Return the parameter values in `row`, without its score, time and status.

        Args:
            row: An element of `table`.
        """
        return {name: value for name, value in row.items() if name not in _RESULT_KEYS}

    def __repr__(self) -> str:
        return repr(self.table)


def format_params(params: dict[str, Any]) -> str:
    """Return a short label for the grid point `params`."""
    return ", ".join(
        _format_value(value) if name in ("optimizer", "loss") else f"{name}={_format_value(value)}"
        for name, value in params.items()
    )


def _format_value(value: Any) -> str:
    """Format the setting `value`, omitting the default-valued fields of a dataclass."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if not is_dataclass(value) or isinstance(value, type | Result):
        return " ".join(str(getattr(value, "__name__", value)).split())
    arguments = [
        ("" if field_index == 0 else f"{field.name}=") + _format_value(getattr(value, field.name))
        for field_index, field in enumerate(fields(value))
        if getattr(value, field.name) != field.default
    ]
    return f"{type(value).__name__}({', '.join(arguments)})"
