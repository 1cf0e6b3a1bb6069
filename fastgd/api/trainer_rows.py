"""Predict and learn one dict row of a `Trainer`, in buffers that are allocated once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from fastgd.data.assembly import replace_csr_arrays
from fastgd.data.block import Block
from fastgd.data.inputs import SmallChunkEncoder
from fastgd.data.row_encoder import RowEncoder
from fastgd.data.validation import MAX_MAGNITUDE
from fastgd.data.vocabulary import Vocabulary
from fastgd.losses import Logistic
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.partial_model import PartialModel
from fastgd.solvers.online.selection import assign_level_penalties

_MAX_SCALAR_LOGIT = 100  # `compute_probabilities` clips much larger scores.
_SCALAR_TARGET_TYPES = frozenset(
    {int, float, bool, np.int64, np.int32, np.float64, np.float32, np.bool_}
)


def wrap_scalar_target(X: Any, y: Any) -> Any:
    """Return `[y]` if `y` is a number and `X` is a dict or a list of one dict, or else `y`."""
    if type(y) not in _SCALAR_TARGET_TYPES:
        return y
    row = X[0] if type(X) is list and len(X) == 1 else X
    return [y] if type(row) is dict or isinstance(row, Mapping) else y


def compute_logistic_probabilities(loss: Logistic, z: float) -> np.ndarray:
    """Return `loss.compute_probabilities` for the score `z`, several times faster than NumPy.

    The derivative for either label has the magnitude of the other label's probability.
    """
    if not abs(z) < _MAX_SCALAR_LOGIT:
        return loss.compute_probabilities(np.array([z]))
    return np.array([[-loss.derivative(z, 1.0), loss.derivative(z, -1.0)]])


class RowProcessor:
    """Handles the results of `read_row` for one learner.

    A method that returns None has changed nothing, and the row must be processed as a table.

    Args:
        vocabulary: The stream's terms and levels, which `RowEncoder` must support.
        model: The model of the stream's learner.
        target_encoder: Supplies the loss and the encoding of labels. None disables `learn_row`.
    """

    def __init__(
        self, vocabulary: Vocabulary, model: PartialModel, target_encoder: SmallChunkEncoder | None
    ) -> None:
        self._vocabulary = vocabulary
        self._model = model
        self._target_encoder = target_encoder
        self._encoder = RowEncoder(vocabulary)
        self.block = _make_row_block(self._encoder, model.learner)
        model.learner.register_reusable_block(self.block)

    def compute_scores(self, row: dict[Any, Any]) -> np.ndarray | None:
        """Return the scores of `row`, of shape (1,) or (1, outputs)."""
        encoder = self._encoder
        if not encoder.encode_row(row, should_index_new_levels=False):
            return None
        if encoder.new_levels and self._model.learner.settings.base:
            return None  # `Result` encodes an unseen level as the reference level, and warns.
        return self._model.compute_scores(encoder.column_indices, encoder.row_with_intercept)

    def learn_row(self, row: dict[Any, Any], y: Any) -> float | None:
        """Update the model on `row` and `y`, and return the row's loss before the update."""
        encoder = self._encoder
        vocabulary = self._vocabulary
        learner = self._model.learner
        previous_column_count = vocabulary.column_count
        if not encoder.encode_row(row, should_index_new_levels=True):
            return None
        has_capacity = previous_column_count + len(encoder.new_levels) <= learner.column_count
        if not (has_capacity and self._write_target(y)):
            return None
        if not learner.is_sparse:
            self.block.X[0] = np.bincount(
                encoder.column_indices, encoder.values, learner.column_count
            )
        if not encoder.new_levels:
            return self._model.process_chunk(self.block)
        loss = None
        try:
            vocabulary.add_row_levels(encoder.new_levels)
            if assign_level_penalties(learner, vocabulary, previous_column_count):
                loss = self._model.process_chunk(self.block)
        finally:
            if loss is None:
                vocabulary.truncate_columns(previous_column_count)
        return loss

    def _write_target(self, y: Any) -> bool:
        """Write `y` to `block`. Return False unless it is a list or array of one valid target."""
        target_encoder = self._target_encoder
        if type(y) is np.ndarray and y.shape == (1,) and y.dtype.kind in "biufUO":
            y = y.tolist()
        if target_encoder is None or type(y) is not list or len(y) != 1:
            return False
        if target_encoder.encode_label:
            try:
                self.block.y[0, 0] = target_encoder.encode_label(y[0])
            except KeyError, TypeError:
                return False
            return True
        if type(y[0]) not in _SCALAR_TARGET_TYPES:
            return False
        if not abs(y[0] if type(y[0]) is int else float(y[0])) < MAX_MAGNITUDE:
            return False
        self.block.y[0, 0] = y[0]
        target_encoder.loss.check_targets(self.block.y)
        return True


def _make_row_block(encoder: RowEncoder, learner: Learner) -> Block:
    """Return a block of one row for `learner`. A sparse one shares the arrays of `encoder`."""
    shape = (1, learner.column_count)
    if not learner.is_sparse:
        return Block.from_arrays(np.zeros(shape), np.zeros((1, 1)))
    indptr = np.array([0, len(encoder.values)], np.int32)
    X = replace_csr_arrays(
        scipy.sparse.csr_array(shape), encoder.values, encoder.column_indices, indptr
    )
    return Block.from_arrays(X, np.zeros((1, 1)))
