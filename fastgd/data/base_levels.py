"""Reference levels: reparameterize one-hot coefficients to treatment coding.

A categorical column's features sum to the intercept's column, and a cross's features sum to the
features of its operands. Without a penalty, moving a constant between those coefficients changes
no score, so one coefficient of each such set can be fixed at 0.
"""

from collections.abc import Mapping

import numpy as np
import scipy

from fastgd.data.schema import Schema
from fastgd.data.series import convert_to_column
from fastgd.data.terms import Categories, Cross

_RELATIVE_TIE_TOLERANCE = 1e-9  # Weight fractions this close differ only by rounding error.


def find_reference_indices(
    schema: Schema | None, base: object, is_stream: bool = False
) -> dict[str, int]:
    """Map each column name in the setting `base` to the index of its reference level in `schema`.

    If `is_stream`, a level that has not occurred yet is omitted instead of raising ValueError.
    """
    if base is None:
        return {}
    if not isinstance(base, Mapping):
        raise TypeError(f"base must be a dict from columns to levels, not {base!r}")
    reference_indices = {}
    for column_name, level in base.items():
        term = schema.single_column_terms.get(str(column_name)) if schema else None
        if is_stream and schema and term in schema.unknown_terms:
            continue  # The column has contained only missing values.
        if not isinstance(term, Categories):
            raise ValueError(f"base names {column_name!r}, which is not a categorical column of X")
        level_index = int(term.levels.encode(convert_to_column([level], "base"))[0])
        if level_index >= 0:
            reference_indices[term.name] = level_index
        elif not is_stream:
            raise ValueError(
                f"base gives {level!r} for column {column_name!r}, "
                f"whose levels are {term.levels.values}"
            )
    return reference_indices


def find_reference_feature_indices(
    schema: Schema | None, reference_indices: dict[str, int]
) -> np.ndarray:
    """Return the feature index in `schema` of each level in `reference_indices`.

    `reference_indices` maps column names to level indices.
    """
    term_slices = schema.get_term_slices() if schema else []
    start_indices = {term.column_names: feature_slice.start for term, feature_slice in term_slices}
    return np.array(
        [start_indices[name,] + level_index for name, level_index in reference_indices.items()],
        np.intp,
    )


def find_features_with_reference(schema: Schema, reference_indices: dict[str, int]) -> np.ndarray:
    """Return a mask of the features whose categorical columns are all in `reference_indices`."""
    names_without_reference = {
        name
        for name, term in schema.single_column_terms.items()
        if isinstance(term, Categories) and name not in reference_indices
    }
    has_reference = np.ones(schema.feature_count, bool)
    for term, feature_slice in schema.get_term_slices():
        has_reference[feature_slice] = names_without_reference.isdisjoint(term.column_names)
    return has_reference


class BaseLevelTransform:
    """Reparameterizes `parameters` in place, so that the coefficients of reference levels are 0.

    Args:
        schema: The model's terms.
        parameters: The coefficients, then the intercept, along axis 0. It may have further axes.
        is_free: Whether each parameter is fitted, with neither a penalty nor bounds.
        weight_fractions: For the feature of each level or pair, its fraction of the total weight.
        reference_indices: The index of each user-specified reference level, by column name.
        is_separated: Whether each feature has no finite estimate. Such a feature becomes a
            reference level only if no other can.
    """

    def __init__(
        self,
        schema: Schema,
        parameters: np.ndarray,
        is_free: np.ndarray,
        weight_fractions: np.ndarray,
        reference_indices: dict[str, int],
        is_separated: np.ndarray | None = None,
    ) -> None:
        self.schema = schema
        self.parameters = parameters
        self.is_free = is_free
        self.weight_fractions = weight_fractions
        self.reference_indices = reference_indices
        if is_separated is None:
            is_separated = np.zeros(len(weight_fractions), bool)
        self.is_separated = is_separated
        self.feature_indices_by_term = {
            term.column_names: np.arange(feature_slice.start, feature_slice.stop)
            for term, feature_slice in schema.get_term_slices()
        }
        self.feature_indices_by_name = {
            name: self.feature_indices_by_term[name,] for name in schema.single_column_terms
        }
        self.zeroed_feature_indices: list[np.ndarray] = []

    def apply_reference_levels(self) -> np.ndarray:
        """Reparameterize all terms, and return the sorted indices of the features fixed at 0."""
        for cross in self.schema.crosses:
            self._reparameterize_interaction(
                cross, self.feature_indices_by_term[cross.column_names]
            )
        # The features whose sum is 1 in every row: initially the intercept.
        constant_feature_indices = np.array([self.schema.feature_count])
        for term in self.schema.single_column_terms.values():
            feature_indices = self.feature_indices_by_name[term.name]
            if not (isinstance(term, Categories) and self.is_free[feature_indices].all()):
                continue
            observed_feature_indices = feature_indices[self._find_observed_levels(term)]
            if self.is_free[constant_feature_indices].all():
                reference_feature_index = feature_indices[self._select_reference_level(term)]
                self._shift_coefficients(
                    observed_feature_indices, reference_feature_index, constant_feature_indices
                )
            else:  # Without an intercept, the first unpenalized column has no reference level.
                constant_feature_indices = observed_feature_indices
        return np.sort(np.concatenate([np.empty(0, np.intp), *self.zeroed_feature_indices]))

    def _find_observed_levels(self, term: Categories) -> np.ndarray:
        """Return a mask of the levels of `term` that have training rows.

        The coefficients of other levels, such as those absent from a fold, remain 0.
        """
        return self.weight_fractions[self.feature_indices_by_name[term.name]] > 0

    def _select_reference_level(self, term: Categories) -> int:
        """Return the index of the reference level of `term`.

        It is `reference_indices[term.name]` if that level has training rows, and otherwise the
        index of the most frequent level.
        """
        feature_indices = self.feature_indices_by_name[term.name]
        level_fractions = self.weight_fractions[feature_indices]
        requested_index = self.reference_indices.get(term.name)
        if requested_index is not None and level_fractions[requested_index] > 0:
            return requested_index
        priorities = level_fractions * np.where(
            self.is_separated[feature_indices], _RELATIVE_TIE_TOLERANCE, 1
        )
        return int((priorities >= priorities.max() * (1 - _RELATIVE_TIE_TOLERANCE)).argmax())

    def _shift_coefficients(
        self, source_indices: np.ndarray, reference_feature_index: int, target_indices: np.ndarray
    ) -> None:
        """Subtract a coefficient at `source_indices`, and add it at `target_indices`.

        The coefficient is `parameters[reference_feature_index]`. The source features and the target
        features must have the same sum in every row.
        """
        shift = self.parameters[reference_feature_index].copy()
        self.parameters[source_indices] -= shift
        self.parameters[target_indices] += shift
        self.zeroed_feature_indices.append(np.array([reference_feature_index]))

    def _reparameterize_interaction(self, cross: Cross, feature_indices: np.ndarray) -> None:
        """Transfer the redundant coefficients of `cross`, at `feature_indices`, to its operands."""
        if not (cross.categorical_terms and self.is_free[feature_indices].all()):
            return
        if cross.pairs is not None:
            self._reparameterize_level_pairs(cross, feature_indices)
            return
        [term] = cross.categorical_terms
        [numeric_name] = (name for name in cross.column_names if name != term.name)
        slope_feature_indices = self.feature_indices_by_name[numeric_name][:1]
        if self.is_free[slope_feature_indices].all():
            observed_feature_indices = feature_indices[self._find_observed_levels(term)]
            reference_feature_index = feature_indices[self._select_reference_level(term)]
            self._shift_coefficients(
                observed_feature_indices, reference_feature_index, slope_feature_indices
            )

    def _reparameterize_level_pairs(self, cross: Cross, feature_indices: np.ndarray) -> None:
        """Set the redundant coefficients of `cross`, at `feature_indices`, to 0.

        They form a spanning forest of the graph whose nodes are levels and whose edges are level
        pairs. Pairs that contain a reference level have priority, so the result is treatment coding
        if all pairs occur.
        """
        left_term, right_term = cross.categorical_terms
        node_feature_indices = np.concatenate(
            [
                self.feature_indices_by_name[left_term.name],
                self.feature_indices_by_name[right_term.name],
            ]
        )
        if not self.is_free[node_feature_indices].all():
            return
        node_count = len(node_feature_indices)
        is_observed = self.weight_fractions[feature_indices] > 0
        edge_feature_indices = feature_indices[is_observed]
        left_codes, right_codes = (codes[is_observed] for codes in cross.get_operand_codes())
        is_preferred = left_codes == self._select_reference_level(left_term)
        is_preferred |= right_codes == self._select_reference_level(right_term)
        is_preferred &= ~self.is_separated[edge_feature_indices]
        endpoint_indices = np.stack([left_codes, left_term.feature_count + right_codes], axis=1)
        forest_edge_indices, root_indices = _find_spanning_forest(
            endpoint_indices, is_preferred, node_count
        )
        forest_feature_indices = edge_feature_indices[forest_edge_indices]
        shifts = _solve_node_shifts(
            endpoint_indices[forest_edge_indices],
            root_indices,
            self.parameters[forest_feature_indices],
        )
        self.parameters[node_feature_indices] += shifts
        self.parameters[edge_feature_indices] -= shifts[endpoint_indices].sum(axis=1)
        self.parameters[forest_feature_indices] = 0
        self.zeroed_feature_indices.append(forest_feature_indices)


def _find_spanning_forest(
    endpoint_indices: np.ndarray, is_preferred: np.ndarray, node_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the edge indices of a spanning forest, and the index of each tree's root node.

    The graph has `node_count` nodes, and edge `i` joins the nodes `endpoint_indices[i]`. The forest
    maximizes the number of edges for which `is_preferred` is true.
    """
    sorted_edge_indices = np.argsort(~is_preferred, kind="stable")
    edge_weights = np.arange(1.0, len(sorted_edge_indices) + 1)
    graph = scipy.sparse.csr_array(
        (edge_weights, endpoint_indices[sorted_edge_indices].T.astype(np.int32)),
        (node_count, node_count),
    )
    forest = scipy.sparse.csgraph.minimum_spanning_tree(graph)
    _, tree_labels = scipy.sparse.csgraph.connected_components(forest, directed=False)
    _, root_indices = np.unique(tree_labels, return_index=True)
    return sorted_edge_indices[forest.data.astype(np.intp) - 1], root_indices


def _solve_node_shifts(
    endpoint_indices: np.ndarray, root_indices: np.ndarray, edge_coefficients: np.ndarray
) -> np.ndarray:
    """Return a coefficient shift for each node of the forest with the edges `endpoint_indices`.

    The shifts of the two nodes `endpoint_indices[i]` sum to `edge_coefficients[i]`. The shifts at
    `root_indices` are 0.
    """
    edge_count = len(endpoint_indices)
    node_count = edge_count + len(root_indices)
    equation_indices = np.concatenate(
        [np.arange(edge_count).repeat(2), np.arange(edge_count, node_count)]
    )
    node_indices = np.concatenate([endpoint_indices.ravel(), root_indices])
    system_matrix = scipy.sparse.csc_array(
        (np.ones(len(node_indices)), (equation_indices, node_indices))
    )
    right_hand_side = np.zeros((node_count, *edge_coefficients.shape[1:]), edge_coefficients.dtype)
    right_hand_side[:edge_count] = edge_coefficients
    shifts = scipy.sparse.linalg.splu(system_matrix).solve(right_hand_side.reshape(node_count, -1))
    return shifts.reshape(right_hand_side.shape)
