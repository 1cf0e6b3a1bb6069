"""`Path`, the return type of `fit_path`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np
import scipy

from fastgd.result import Result


class ResultBatch(NamedTuple):
    """The results for consecutive alphas, which are constructed on demand."""

    template: Result  # The fields that the results have in common. Its `coef` has no rows.
    coef: np.ndarray  # A row of flattened coefficients for each result.
    overrides: list[dict[str, Any]]  # For each result, the fields that replace those of `template`.

    @classmethod
    def from_result(cls, result: Result) -> ResultBatch:
        """Return the batch that contains only `result`."""
        template = replace(result, coef=np.empty((0, *result.coef.shape[1:])))
        return cls(template, result.coef.reshape(1, -1), [{}])

    def build_result(self, index: int) -> Result:
        """Return result `index` of the batch."""
        return _make_result(self.template, self.coef[index], self.overrides[index])


def _make_result(template: Result, flat_coef: np.ndarray, overrides: dict[str, Any]) -> Result:
    """Return a copy of `template` with the coefficients `flat_coef` and the fields `overrides`."""
    return replace(template, coef=flat_coef.reshape(-1, *template.coef.shape[1:]), **overrides)


@dataclass(repr=False, eq=False)
class Path(Sequence[Result]):
    """A sequence with one `Result` per value of `alphas`, constructed when it is indexed.

    Attributes:
        alphas: The penalties, in decreasing order.
        l1_ratio: The fraction of each penalty that is L1.
        coef: A CSR array whose row `i` is `path[i].coef.ravel()`.
        scores: For each alpha, the weighted mean over folds, or the score of pooled predictions.
        std_errors: The standard errors of `scores`.
        fold_scores: A row of scores for each fold.
        metric: The name of the scores' metric.
        best_index, best_1se_index: The indices of `best` and `best_1se`.
    """

    alphas: np.ndarray
    l1_ratio: float
    coef: scipy.sparse.csr_array
    _results: list[Result]  # The `ResultBatch.template` of each alpha.
    scores: np.ndarray | None = None
    std_errors: np.ndarray | None = None
    fold_scores: np.ndarray | None = None
    metric: str | None = None
    best_index: int | None = None
    best_1se_index: int | None = None
    _overrides: Sequence[dict[str, Any]] = ()  # Pickles of version 0.4 and earlier have none.

    @classmethod
    def from_batches(
        cls, alphas: np.ndarray, l1_ratio: float, batches: Iterable[ResultBatch]
    ) -> Path:
        """Return the path of `batches`, which contain a result for each of `alphas`.

        The results were fitted with `l1_ratio`. Only their nonzero coefficients are stored.
        """
        nonzero_values = []
        flat_indices = []
        templates: list[Result] = []
        overrides = []
        for batch in batches:
            row_length = batch.coef.shape[1]
            is_nonzero = batch.coef != 0
            nonzero_values.append(batch.coef[is_nonzero])
            flat_indices.append(np.flatnonzero(is_nonzero) + len(templates) * row_length)
            templates += [batch.template] * len(batch.coef)
            overrides += batch.overrides
        all_indices = np.concatenate(flat_indices)
        indptr = all_indices.searchsorted(row_length * np.arange(len(alphas) + 1))
        csr_arrays = np.concatenate(nonzero_values), all_indices % row_length, indptr
        coef = scipy.sparse.csr_array(csr_arrays, (len(alphas), row_length))
        return cls(alphas, l1_ratio, coef, templates, _overrides=overrides)

    def __len__(self) -> int:
        return len(self.alphas)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return list(map(self._build_result, range(len(self))[index]))
        return self._build_result(range(len(self))[index])

    def _build_result(self, index: int) -> Result:
        """Return the result for `alphas[index]`, where `index` is not negative."""
        entry_slice = slice(*self.coef.indptr[index : index + 2])
        coef = np.zeros(self.coef.shape[1])
        coef[self.coef.indices[entry_slice]] = self.coef.data[entry_slice]
        return _make_result(self._results[index], coef, self._get_overrides(index))

    def _get_overrides(self, index: int) -> dict[str, Any]:
        """Return the fields in which result `index` differs from its template."""
        return self._overrides[index] if self._overrides else {}

    @property
    def intercept(self) -> np.ndarray:
        """The intercept of each result."""
        return np.array(
            [
                self._get_overrides(index).get("intercept", template.intercept)
                for index, template in enumerate(self._results)
            ]
        )

    @property
    def nonzeros(self) -> np.ndarray:
        """The number of non-zero coefficients of each result."""
        return np.diff(self.coef.indptr)

    @property
    def best(self) -> Result:
        """The result whose penalty has the best score."""
        if self.best_index is None:
            raise AttributeError("best requires scores: pass cv= or validation= to fit_path")
        return self[self.best_index]

    @property
    def best_1se(self) -> Result:
        """The most penalized result whose score is within one standard error of the best."""
        if self.best_1se_index is None:
            raise AttributeError(
                "best_1se requires standard errors: pass cv= with at least 2 folds"
            )
        return self[self.best_1se_index]

    def __repr__(self) -> str:
        labels = {self.best_1se_index: "best_1se", self.best_index: "best"}
        displayed_indices = set(np.linspace(0, len(self) - 1, 10).round().astype(int).tolist())
        displayed_indices |= {index for index in labels if index is not None}
        lines = [f"Path of {len(self)} penalties, with l1_ratio={self.l1_ratio:g}"]
        lines.append(f"{'':6}{'alpha':>12}{'non-zero':>10}  {self.metric or 'objective'}")
        for i in sorted(displayed_indices):
            result = self[i]
            score = result.objective if self.scores is None else self.scores[i]
            std_error = "" if self.std_errors is None else f" ± {self.std_errors[i]:.3g}"
            nonzero_count = np.count_nonzero(result.coef)
            line = f"{i:6}{self.alphas[i]:12.5g}{nonzero_count:10}  {score:#.6g}{std_error}"
            lines.append(f"{line}  {labels.get(i, '')}".rstrip())
        return "\n".join(lines)
