"""A model's coefficients with their uncertainty, as arrays, text, HTML or a data frame."""

import html
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
lazy import pandas

from fastgd.inference.wald import (
    TermName,
    TermTests,
    WaldTest,
    compute_wald_test,
    format_term_name,
    subtract_first_level,
)

type TermNames = TermName | Iterable[TermName]

_MAX_DISPLAYED_ROWS = 60  # `repr` omits the middle of a longer table.
_LINE_WIDTH = 88
# Each mask field of `Summary`, and the label that replaces the standard error where it is true.
_LABELS_BY_MASK = {
    "base": "base",
    "aliased": "aliased",
    "separated": "separated",
    "nested": "nested",
    "unit_leverage": "leverage 1",
    "negative_variance": "negative",
}


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The result of `Result.summary`. Arrays have one entry per listed coefficient.

    Attributes:
        names: The feature names, then "intercept" if one was fitted. Fixed effects, which absorb
            the intercept, are omitted. The softmax has "class: feature" for each class but the
            first.
        coef: The estimates.
        covariance: The covariance matrix of the estimates.
        base: Mask of the reference levels, whose standard errors are 0.
        aliased: Mask of the coefficients that are not identified, whose standard errors are NaN.
        title: The loss and the covariance type.
        level: The confidence level of the intervals.
        t_df: The degrees of freedom of a t test, or None for a z test.
        rows: The number of rows with positive weight, or the sum of frequency weights.
        df_residual: The residual degrees of freedom.
        clusters: The number of clusters, or None. For multiway clusters, the minimum.
        deviance, null_deviance, dispersion, log_likelihood, aic: The fit statistics, which are NaN
            for a loss that is not a likelihood.
        notes: The remarks that are printed below the table.
        separated: Mask of the coefficients that have no finite maximum-likelihood estimate.
        nested: Mask of the coefficients that depend on a column that is nonzero in only one
            cluster.
        unit_leverage: Mask of the coefficients that depend on a row of leverage 1.
        negative_variance: Mask of the coefficients whose multiway clustered variance is negative.
        cluster_counts: The number of clusters in each dimension.
        terms: The indices in `names` of each column and interaction.
        absorbed: The number of levels of each term that is absorbed as fixed effects, or None.
        singletons: The number of rows that their own absorbed level fits exactly.
        classes: The classes of a softmax model, or None. The first is the reference class.
        theta, theta_std_error: The negative binomial's estimated `theta` with its model-based
            standard error, or None if `theta` was not estimated.
        centered_terms: The categorical columns that have an L2 penalty instead of a reference
            level. The data determines only the differences between their levels.
    """

    names: list[str]
    coef: np.ndarray
    covariance: np.ndarray
    base: np.ndarray
    aliased: np.ndarray
    title: str
    level: float
    t_df: float | None
    rows: float
    df_residual: float
    clusters: int | None
    deviance: float
    null_deviance: float
    dispersion: float
    log_likelihood: float
    aic: float
    notes: list[str]
    # Masks of the other NaN standard errors. They are None in pickles of version 0.2.0.
    separated: np.ndarray | None = None
    nested: np.ndarray | None = None
    unit_leverage: np.ndarray | None = None
    negative_variance: np.ndarray | None = None
    cluster_counts: tuple[int, ...] = ()
    terms: dict[str, np.ndarray] | None = None
    absorbed: dict[str, int] | None = None
    singletons: int = 0
    classes: np.ndarray | None = None
    theta: float | None = None
    theta_std_error: float | None = None
    centered_terms: tuple[str, ...] = ()

    @property
    def std_error(self) -> np.ndarray:
        """The standard error of each coefficient."""
        return np.sqrt(np.maximum(self.covariance.diagonal(), 0))

    @property
    def statistic(self) -> np.ndarray:
        """Each coefficient divided by its standard error: z or t."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.std_error

    @property
    def p_value(self) -> np.ndarray:
        """The two-sided p-value of each coefficient, for the null hypothesis that it is 0."""
        lower_tail_limit = -abs(self.statistic)
        return 2 * (
            scipy.special.stdtr(self.t_df, lower_tail_limit)
            if self.t_df
            else scipy.special.ndtr(lower_tail_limit)
        )

    @property
    def interval(self) -> np.ndarray:
        """The confidence intervals: one row of lower and upper limits per coefficient."""
        probability = (1 + self.level) / 2
        if self.t_df:
            quantile = scipy.special.stdtrit(self.t_df, probability)
        else:
            quantile = scipy.special.ndtri(probability)
        return self.coef[:, None] + np.outer(self.std_error, [-quantile, quantile])

    def test_terms(self, names: TermNames | Mapping[str, TermNames] | None = None) -> TermTests:
        """Return the joint Wald test that all coefficients of a term are 0, for each of `names`.

        The tests use `covariance`, and omit the coefficients whose standard errors are undefined.

        Args:
            names: Column names, interactions as "a:b" or `("a", "b")` in a list, or single
                features. A column's test excludes its interactions. A dict maps the name of each
                test to a list of these, which it tests jointly. The default is every listed term.

        Raises:
            ValueError: A name is unknown, or is absorbed as fixed effects.
        """
        if names is None:
            names = list(self.terms or self.names)
        if isinstance(names, Mapping):
            groups = {str(label): _list_terms(members) for label, members in names.items()}
        else:
            groups = {format_term_name(name): [name] for name in _list_terms(names)}
        tests = {label: self._test_group(members) for label, members in groups.items()}
        return TermTests.from_tests(tests, self.t_df)

    def to_frame(self) -> pandas.DataFrame:
        """Return the table as a pandas data frame, indexed by name."""
        return pandas.DataFrame(self._compute_columns() | self._get_masks(), index=self.names)

    def __str__(self) -> str:
        return self._format_text(len(self.names))

    def __repr__(self) -> str:
        return self._format_text(_MAX_DISPLAYED_ROWS)

    def _repr_html_(self) -> str:
        table_cells = self._format_cells(_MAX_DISPLAYED_ROWS)
        header_cells, *body_rows = (list(map(html.escape, row_cells)) for row_cells in table_cells)
        html_lines = ["<table>", f"<caption>{html.escape(self.title)}</caption>"]
        html_lines.append(f"<tr><th>{'</th><th>'.join(header_cells)}</th></tr>")
        html_lines += [
            f"<tr><th>{feature_name}</th><td>{'</td><td>'.join(row_cells)}</td></tr>"
            for feature_name, *row_cells in body_rows
        ]
        paragraphs = [
            f"<p>{html.escape(text)}</p>" for text in (*self._format_statistics(), *self.notes)
        ]
        return "\n".join([*html_lines, "</table>", *paragraphs])

    def _test_group(self, names: list[TermName]) -> WaldTest:
        """Return the joint test of all terms and features in `names`."""
        indices_by_name = dict(map(self._find_term, names))
        indices = np.unique(np.concatenate([np.empty(0, np.intp), *indices_by_name.values()]))
        coef = self.coef[indices]
        covariance = self.covariance[np.ix_(indices, indices)]
        contrast_count = 1 if self.classes is None else len(self.classes) - 1
        for name, term_indices in indices_by_name.items():
            if name in self.centered_terms:
                for level_indices in np.split(indices.searchsorted(term_indices), contrast_count):
                    subtract_first_level(coef, covariance, level_indices)
        max_rank = math.inf if self.clusters is None else self.clusters - 1
        return compute_wald_test(coef, covariance, self.t_df, max_rank)

    def _find_term(self, name: TermName) -> tuple[str, np.ndarray]:
        """Return the model's name for the term or feature `name`, and its coefficients' indices."""
        terms = self.terms or {}
        name_text = format_term_name(name)
        column_names = name if isinstance(name, tuple | list) else name_text.split(":")
        for term_name in name_text, format_term_name(column_names[::-1]):
            if term_name in terms:
                return term_name, terms[term_name]
            if term_name in (self.absorbed or {}):
                raise ValueError(
                    f"{name_text!r} is absorbed as fixed effects, so its levels have no "
                    "covariance: exclude it from absorb, as in summary(X, absorb=False)"
                )
        labels = () if self.classes is None else self.classes[1:]
        feature_names = {name_text, *(f"{label}: {name_text}" for label in labels)}
        indices = np.flatnonzero([feature_name in feature_names for feature_name in self.names])
        if not len(indices):
            raise ValueError(
                f"{name_text!r} is not a term of the model, whose terms are {list(terms)}"
            )
        return name_text, indices

    def _format_text(self, max_row_count: int) -> str:
        table_cells = self._format_cells(max_row_count)
        name_width, *column_widths = (
            max(map(len, column_cells)) for column_cells in zip(*table_cells, strict=True)
        )
        table_lines = [
            "  ".join(
                [
                    feature_name.ljust(name_width),
                    *map(str.rjust, row_cells, column_widths, strict=True),
                ]
            ).rstrip()
            for feature_name, *row_cells in table_cells
        ]
        statistics_text = "\n".join(self._format_statistics())
        wrapped_notes = [textwrap.fill(note, _LINE_WIDTH) for note in self.notes]
        return "\n\n".join([self.title, "\n".join(table_lines), statistics_text, *wrapped_notes])

    def _compute_columns(self) -> dict[str, np.ndarray]:
        lower_limits, upper_limits = self.interval.T
        columns_by_name = {
            column_name: getattr(self, column_name)
            for column_name in ("coef", "std_error", "statistic", "p_value")
        }
        return columns_by_name | {"low": lower_limits, "high": upper_limits}

    def _get_masks(self) -> dict[str, np.ndarray]:
        return {
            mask_name: mask
            for mask_name in _LABELS_BY_MASK
            if (mask := getattr(self, mask_name)) is not None
        }

    def _format_cells(self, max_row_count: int) -> list[list[str]]:
        """Return the table's cells as strings: the header, then at most `max_row_count` rows."""
        percentiles = (f"{100 * (1 + sign * self.level) / 2:g}%" for sign in (-1, 1))
        header = ["", "coef", "std error", "t" if self.t_df else "z", "p-value", *percentiles]
        table_values = np.column_stack(list(self._compute_columns().values()))
        displayed_indices = list(range(len(self.names)))
        omitted_count = len(displayed_indices) - max_row_count
        if omitted_count > 0:
            del displayed_indices[max_row_count // 2 : max_row_count // 2 + omitted_count]
        formatted_rows = [
            self._format_row(coefficient_index, *table_values[coefficient_index])
            for coefficient_index in displayed_indices
        ]
        if omitted_count > 0:
            formatted_rows.insert(max_row_count // 2, [f"... ({omitted_count:,} more)", *[""] * 6])
        return [header, *formatted_rows]

    def _format_row(
        self,
        coefficient_index: int,
        coef: float,
        std_error: float,
        test_statistic: float,
        p_value: float,
        *confidence_limits: float,
    ) -> list[str]:
        mask_labels = [
            _LABELS_BY_MASK[mask_name]
            for mask_name, mask in self._get_masks().items()
            if mask[coefficient_index]
        ]
        if mask_labels:
            cells = [mask_labels[0], *[""] * 4]
        else:
            cells = [f"{std_error:#.4g}", f"{test_statistic:.2f}", f"{p_value:.2g}"]
            cells += [f"{confidence_limit:#.4g}" for confidence_limit in confidence_limits]
        return [self.names[coefficient_index], f"{coef:#.5g}" if coef else "0", *cells]

    def _format_statistics(self) -> list[str]:
        statistic_groups: list[dict[str, Any]] = [
            {"Rows": self.rows, "residual df": self.df_residual, "clusters": self.clusters},
            {"Theta": self.theta, "std error": self.theta_std_error},
            {"Deviance": self.deviance, "null deviance": self.null_deviance},
            {"Dispersion": self.dispersion, "log-likelihood": self.log_likelihood, "AIC": self.aic},
        ]
        formatted_groups = (
            [f"{name} {value:,.9g}" for name, value in group.items() if _is_defined(value)]
            for group in statistic_groups
        )
        lines = [", ".join(group) for group in formatted_groups if group]
        if len(self.cluster_counts) > 1:
            lines[0] += f" (the minimum of {', '.join(map(str, self.cluster_counts))})"
        if self.absorbed:
            descriptions = (f"{name} ({count:,} levels)" for name, count in self.absorbed.items())
            lines.insert(0, f"Fixed effects: {', '.join(descriptions)}")
        return lines


def _list_terms(names: TermNames) -> list[TermName]:
    """Return `names` as a list. A string or a number is one name."""
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _is_defined(value: float | None) -> bool:
    return value is not None and not math.isnan(value)
