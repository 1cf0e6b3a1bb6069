"""The summary of a softmax (multinomial logistic) model, from rows held in memory.

Adding a constant to a feature's coefficients in all classes changes no probability, so the summary
lists each class minus the first. With the probabilities `p` and the one-hot label `e` of a row `x`
(Böhning, 1992):

    gradient = (p - e) ⊗ x,    Hessian = (diag(p) - p p') ⊗ x x'

An L2 penalty `R` on the coefficients of all `C` classes is `(I - 1 1' / C) ⊗ R` on the contrasts.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from fastgd.data.block import Block
from fastgd.data.deferred_sum import defer_large_task
from fastgd.data.matrix import DesignMatrix, uncenter_parameters
from fastgd.inference.covariance import compute_inverse_root, find_aliased_functionals
from fastgd.inference.derivatives import Totals, compute_center
from fastgd.inference.evaluation import Estimates, FitEvaluation
from fastgd.inference.factors import compute_rank
from fastgd.inference.likelihood import LikelihoodSums
from fastgd.inference.listing import Listing
from fastgd.inference.options import Options
from fastgd.inference.reading import Reader
from fastgd.inference.sample import RobustCovariance, Sample
from fastgd.inference.summary import Summary
from fastgd.linalg.cholesky import Cholesky
from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.host_block import compute_gram_products, compute_softmax_gram
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet


class SoftmaxRows(NamedTuple):
    """The `WhitenedRows` of a softmax model."""

    design: DesignMatrix
    basis: np.ndarray  # Shaped (padded parameters, classes, rank), with 0 for the first class.
    weights: np.ndarray
    probabilities: np.ndarray
    residuals: np.ndarray  # `p - e`

    @property
    def rank(self) -> int:
        return self.basis.shape[2]

    def compute_gradients(self, row_indices: np.ndarray) -> np.ndarray:
        weighted_residuals = self.weights[row_indices, None] * self.residuals[row_indices]
        return np.vecmat(weighted_residuals, self._compute_scores(row_indices))

    def compute_hessian_roots(self, row_indices: np.ndarray) -> np.ndarray:
        probabilities = self.probabilities[row_indices]
        scores = self._compute_scores(row_indices)
        scores -= np.vecmat(probabilities, scores)[:, None]
        return np.sqrt(self.weights[row_indices, None] * probabilities)[:, :, None] * scores

    def _compute_scores(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the scores of `row_indices` along the basis, shaped (rows, classes, rank)."""
        scores = self.design.select_rows(row_indices).matvec(
            self.basis.reshape(len(self.basis), -1)
        )
        return scores.reshape(len(row_indices), *self.basis.shape[1:])


class SoftmaxAnalysis:
    """Computes a `Summary`. The constructor evaluates the model on every row.

    The contrasts are ordered by feature and then by class, except in the summary itself.
    """

    def __init__(self, result: Any, reader: Reader, options: Options, listing: Listing) -> None:
        self.options = options
        self.listing = listing
        self.partition = reader.load_partition().compact_rows()
        self.model = self.partition.model
        block = self.partition.data.block
        assert block is not None
        self.center = compute_center(self.partition.data.get_statistics()[0], self.model)
        self.design = block.make_design_matrix(self.center)
        self.weights = block.weights
        log_probabilities = self._compute_log_probabilities(block)
        is_label = block.y == np.arange(log_probabilities.shape[1])
        self.probabilities = np.exp(log_probabilities)
        self.residuals = self.probabilities - is_label
        frequencies = self.partition.frequencies
        totals = Totals(
            observation_count=float(frequencies.sum() or len(self.weights)),
            weight=float(self.weights.sum()),
            loss=float(-self.weights @ log_probabilities[is_label]),
            pearson=math.nan,
            rounding_scale=float(self.weights.sum()),
        )
        self.evaluation = FitEvaluation(result, self.model, options, totals)
        self.sample = Sample(self.partition, self.evaluation)
        self.is_listed = self.evaluation.build_mask(listing.parameter_indices)
        is_estimated = np.zeros(self.model.parameters.shape, bool)
        is_estimated[self.is_listed & ~self.evaluation.is_reference_level, 1:] = True
        self.estimated_indices = np.flatnonzero(is_estimated)  # In the flattened parameters.

    def build_summary(self) -> Summary:
        """Return the summary of the contrasts with the first class."""
        evaluation = self.evaluation
        cholesky = self._factorize_hessian()
        basis = self._expand_directions(compute_inverse_root(cholesky))
        self._check_optimum(basis)
        covariance = self._estimate_covariance(basis)
        is_nested = self._repeat_for_classes(self.sample.find_nested_columns(self.is_listed))
        is_undetermined = covariance.is_undetermined | is_nested
        is_separated = self._repeat_for_classes(evaluation.is_separated)
        classes = self.model.classes
        assert classes is not None
        class_starts = len(self.listing.names) * np.arange(len(classes) - 1)[:, None]
        estimates = Estimates(
            names=[f"{label}: {name}" for label in classes[1:] for name in self.listing.names],
            terms={
                name: (class_starts + indices).ravel()
                for name, indices in self.listing.terms.items()
            },
            coef=self._list_contrasts(self.model.parameters - self.model.parameters[:, :1]),
            covariance=covariance.matrix,
            base=self._repeat_for_classes(evaluation.is_reference_level),
            separated=is_separated,
            is_unidentified=self._find_aliased_contrasts(cholesky) | is_separated,
            nested=is_undetermined & self.options.is_clustered,
            unit_leverage=is_undetermined & (not self.options.is_clustered),
            cluster_counts=self.sample.cluster_counts,
        )
        likelihood_sums = LikelihoodSums(0, 0, self._compute_null_loss(), 0, 0)
        return evaluation.build_summary(estimates, likelihood_sums, classes=classes)

    def _compute_log_probabilities(self, block: Block) -> np.ndarray:
        """Return the model's log-probability of each class, for each row of `block`."""
        parameters = self.model.parameters
        w = np.pad(parameters, [(0, len(self.center) - len(parameters)), (0, 0)])
        scores = self.design.matvec(uncenter_parameters(w, -self.center, len(parameters) - 1))
        if len(block.offset):
            scores += block.offset
        return scipy.special.log_softmax(scores, axis=1)

    def _factorize_hessian(self) -> Cholesky:
        """Return the factor of the Hessian of the estimated contrasts, for centered columns."""
        indices = self.estimated_indices
        class_weights = self.weights[:, None] * self.probabilities
        class_count = class_weights.shape[1]
        ridge_matrix = scipy.sparse.kron(
            scipy.sparse.diags_array(self.evaluation.ridge_diagonal),
            np.eye(class_count) - 1 / class_count,
            "csr",
        )[indices][:, indices]

        def compute_products(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            products, quadratic_form = compute_gram_products(
                self.design, class_weights, self._expand_directions(directions)
            )
            ridge_products = ridge_matrix @ directions
            return (
                products.reshape(-1, directions.shape[1])[indices] + ridge_products,
                quadratic_form + directions.T @ ridge_products,
            )

        hessian = self.partition.data.map_reduce(
            defer_large_task,
            self.model.parameters.size**2,
            _compute_block_hessian,
            self.center,
            class_weights,
        )
        return Cholesky.from_matrix(
            hessian[np.ix_(indices, indices)] + ridge_matrix, compute_products
        )

    def _expand_directions(self, directions: np.ndarray) -> np.ndarray:
        """Return the columns of `directions`, each expanded to (padded parameters, classes)."""
        class_count = self.probabilities.shape[1]
        expanded_directions = np.zeros((len(self.center) * class_count, directions.shape[1]))
        expanded_directions[self.estimated_indices] = directions
        return expanded_directions.reshape(len(self.center), class_count, -1)

    def _uncenter_directions(self, directions: np.ndarray) -> np.ndarray:
        """Return the listed contrasts of the expanded `directions`, for uncentered columns."""
        column_count = self.design.column_count
        return self._list_contrasts(uncenter_parameters(directions, self.center, column_count))

    def _list_contrasts(self, values: np.ndarray) -> np.ndarray:
        """Return the listed entries of `values`, whose leading axes are (parameters, classes)."""
        return np.concatenate(values[self.listing.parameter_indices, 1:].swapaxes(0, 1))

    def _repeat_for_classes(self, parameter_mask: np.ndarray) -> np.ndarray:
        """Return the entry of `parameter_mask` for each listed contrast."""
        contrast_count = self.probabilities.shape[1] - 1
        return np.tile(parameter_mask[self.listing.parameter_indices], contrast_count)

    def _find_aliased_contrasts(self, cholesky: Cholesky) -> np.ndarray:
        """Return a mask of the listed contrasts that change along the null space of `cholesky`."""
        if not cholesky.is_singular:
            return self._repeat_for_classes(self.evaluation.build_mask(None))
        unit_directions = self._expand_directions(np.diagflat(1 / cholesky.norms))
        return find_aliased_functionals(cholesky, self._uncenter_directions(unit_directions))

    def _check_optimum(self, basis: np.ndarray) -> None:
        """Set the parameter count of `evaluation`, and check the gradient along `basis`."""
        evaluation = self.evaluation
        parameters = self.model.parameters
        ridge_diagonal = evaluation.ridge_diagonal
        basis_rows = basis[: len(parameters)]
        shrinkage = ridge_diagonal @ basis_rows.var(axis=1).sum(axis=1) * parameters.shape[1]
        evaluation.set_parameter_count(basis.shape[2] - float(shrinkage))
        if evaluation.is_separated.any():  # The fit has no optimum.
            return
        gradient = self.design.rmatvec(self.weights[:, None] * self.residuals)[: len(parameters)]
        gradient += ridge_diagonal[:, None] * (parameters - parameters.mean(axis=1, keepdims=True))
        evaluation.check_optimum(float(np.sum(np.tensordot(gradient, basis_rows) ** 2)))

    def _estimate_covariance(self, basis: np.ndarray) -> RobustCovariance:
        """Return the covariance of the listed contrasts, from a `basis` with `B' H B = I`."""
        basis_rows = self._uncenter_directions(basis)
        if self.options.covariance_type == "model":
            return RobustCovariance(basis_rows @ basis_rows.T, np.zeros(len(basis_rows), bool))
        ridge_diagonal = self.evaluation.ridge_diagonal
        nested_factors = [
            factor
            for factor in self.sample.find_nested_effects()
            if not ridge_diagonal[factor.feature_slice].any()
        ]
        nested_count = max(compute_rank(nested_factors) - 1, 0) * (basis.shape[1] - 1)
        rows = SoftmaxRows(self.design, basis, self.weights, self.probabilities, self.residuals)
        return self.sample.estimate_covariance(rows, basis_rows, nested_count)

    def _compute_null_loss(self) -> float:
        """Return the summed loss of the model that has only intercepts and the offset."""
        data = self.partition.data
        problem = Problem.from_data(data, self.model.loss, ElasticNet(), has_intercept=True)
        mean_loss = problem.compute_mean_losses(fit_constant_model(problem)[None]).item()
        return mean_loss * data.total_weight


def _compute_block_hessian(
    block: Block, center: np.ndarray, class_weights: np.ndarray
) -> np.ndarray:
    """Return the softmax Hessian of `block`, whose rows have `class_weights[block.row_indices]`."""
    design = block.make_design_matrix(center)
    return compute_softmax_gram(
        design, class_weights[block.row_indices], np.ones(len(center)), is_sampled=False
    )
