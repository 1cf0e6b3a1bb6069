"""Joint Wald tests that a set of coefficients is 0 (Wald, 1943).

For `q` independent coefficients `b` with the covariance `V`, the statistic `b' V^-1 b` has a
chi-squared distribution with `q` degrees of freedom. Where single coefficients have t tests, it is
divided by `q` and has an F distribution.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
lazy import pandas

# A column's label, a feature's name, or the labels of an interaction's columns.
type TermName = str | int | tuple[str | int, ...] | list[str]

_MIN_EIGENVALUE = 1e-11  # A smaller eigenvalue of a correlation matrix counts as 0.


class WaldTest(NamedTuple):
    """The test of one term.

    Attributes:
        statistic: The F statistic for least squares, and otherwise the chi-squared statistic.
        df: The number of independent coefficients that are tested.
        p_value: The p-value for the null hypothesis that they are all 0.
    """

    statistic: float
    df: int
    p_value: float


@dataclass(frozen=True, repr=False, eq=False)
class TermTests(Mapping[str, WaldTest]):
    """The result of `Summary.test_terms`: a mapping from each term's name to its `WaldTest`.

    Attributes:
        names: The names of the terms.
        statistic, df, p_value: The fields of each term's `WaldTest`, as arrays.
        df_denominator: The denominator degrees of freedom of F tests, or None for chi-squared.
    """

    names: list[str]
    statistic: np.ndarray
    df: np.ndarray
    p_value: np.ndarray
    df_denominator: float | None

    @classmethod
    def from_tests(cls, tests: Mapping[str, WaldTest], df_denominator: float | None) -> TermTests:
        """Return the table of `tests`, which are F tests if `df_denominator` is not None."""
        statistics, dfs, p_values = np.reshape(list(tests.values()), (-1, 3)).T
        return cls(list(tests), statistics, dfs.astype(int), p_values, df_denominator)

    def __getitem__(self, name: TermName) -> WaldTest:
        if format_term_name(name) not in self.names:
            raise KeyError(name)
        i = self.names.index(format_term_name(name))
        return WaldTest(float(self.statistic[i]), int(self.df[i]), float(self.p_value[i]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def to_frame(self) -> pandas.DataFrame:
        """Return the table as a pandas data frame, indexed by name."""
        columns = {field_name: getattr(self, field_name) for field_name in WaldTest._fields}
        return pandas.DataFrame(columns, index=self.names)

    def __repr__(self) -> str:
        name_width = max(map(len, self.names), default=0)
        statistic_name = "F" if self.df_denominator else "chi-squared"
        lines = [f"{'':{name_width}}{statistic_name:>13}{'df':>6}{'p-value':>10}"]
        lines += [
            f"{name:{name_width}}{test.statistic:13.5g}{test.df:6}{test.p_value:10.2g}"
            for name, test in self.items()
        ]
        return "\n".join(lines)


def format_term_name(name: TermName) -> str:
    """Return `name` as text, with a colon between the columns of an interaction."""
    return ":".join(map(str, name)) if isinstance(name, tuple | list) else str(name)


def subtract_first_level(
    coef: np.ndarray, covariance: np.ndarray, level_indices: np.ndarray
) -> None:
    """Convert `coef` and `covariance` at `level_indices` to contrasts with one level, in place.

    That level is the first whose variance is defined, and its variance becomes 0.
    """
    reference_index = level_indices[np.isfinite(covariance.diagonal()[level_indices]).argmax()]
    coef[level_indices] -= coef[reference_index]
    covariance[level_indices] -= covariance[reference_index]
    covariance[:, level_indices] -= covariance[:, reference_index, None]


def compute_wald_test(
    coef: np.ndarray, covariance: np.ndarray, t_df: float | None, max_rank: float
) -> WaldTest:
    """Test that `coef` is 0, omitting the coefficients whose variance in `covariance` is 0 or NaN.

    The result is NaN if none remain, if there are more than `max_rank`, or if `covariance` is
    indefinite. `t_df` is the denominator degrees of freedom of an F test, or None.
    """
    is_tested = covariance.diagonal() > 0
    tested_count = int(is_tested.sum())
    if not 0 < tested_count <= max_rank:
        return WaldTest(math.nan, tested_count, math.nan)
    std_errors = np.sqrt(covariance.diagonal()[is_tested])
    correlations = covariance[np.ix_(is_tested, is_tested)] / np.outer(std_errors, std_errors)
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    if eigenvalues.min() < -_MIN_EIGENVALUE:
        return WaldTest(math.nan, tested_count, math.nan)
    is_positive = eigenvalues > _MIN_EIGENVALUE
    components = (coef[is_tested] / std_errors) @ eigenvectors[:, is_positive]
    chi_squared = float(np.sum(components**2 / eigenvalues[is_positive]))
    df = int(is_positive.sum())
    if t_df:
        return WaldTest(chi_squared / df, df, scipy.special.fdtrc(df, t_df, chi_squared / df))
    return WaldTest(chi_squared, df, scipy.special.chdtrc(df, chi_squared))
