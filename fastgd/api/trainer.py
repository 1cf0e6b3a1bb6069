"""`Trainer`: online learning from a stream of chunks, in a single pass."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

import numpy as np

from fastgd import archive
from fastgd.api import trainer_inputs, trainer_predictions, trainer_result, trainer_state
from fastgd.api.trainer_chunks import ChunkPreparer
from fastgd.api.trainer_rows import RowProcessor, compute_logistic_probabilities, wrap_scalar_target
from fastgd.api.trainer_state import SETTING_NAMES, FittedState, StreamTotals
from fastgd.data.block import Block
from fastgd.data.dataset import count_outputs
from fastgd.data.hashing import check_hash_bits
from fastgd.data.input_spec import InputSpec
from fastgd.data.inputs import Inputs, SmallChunkEncoder
from fastgd.data.row_encoder import RowEncoder, read_row
from fastgd.data.vocabulary import Vocabulary
from fastgd.losses import Logistic, Loss, MarginLoss
from fastgd.result import Result, get_input_spec, set_input_spec
from fastgd.settings import Settings, expand_signature
from fastgd.solvers.history import History
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.partial_model import PartialModel
from fastgd.types import Features, LossLike, RowValues, Targets, TrainerKeywords

MAX_HISTORY_LENGTH = 10_000  # The maximum number of recent chunks in `Result.history`.


class Trainer:
    """Fit a model to a stream of chunks. The default needs no learning rate and no feature scaling.

    >>> trainer = Trainer()
    >>> for x in (1.0, 2.0, 3.0):
    ...     _ = trainer.partial_fit([[x]], [2 * x + 1])
    >>> trainer.predict([[10.0]]).round(6)
    array([21.])

    Args:
        loss: The name of a loss, or an instance from `fastgd.losses`.
        classes: All labels of the stream, for a classifier. By default, those of the first chunk.
        hash_bits: Hash the levels of a table's categorical columns and crosses to `2**hash_bits`
            coefficients, which bounds memory. By default each level has a separate coefficient.
        optimizer: "auto" selects an online method by the shape of the data. Otherwise an optimizer,
            such as `Adam()`, whose state persists between chunks.
        l2: The ridge penalty on the coefficients. The default is 0.
        l1: The lasso penalty on the coefficients.
        penalty_scale: The penalties apply to `penalty_scale * coef`: an array, or a dict by column
            name. "std" is not supported.
        bounds: Bounds on the coefficients: `(low, high)` of numbers, arrays or None, or a dict
            from column names to such pairs.
        intercept: Whether to fit an intercept.
        class_weight: A dict from labels to weights. "balanced" is not supported.
        categorical: The names of numeric or date columns to one-hot encode, like text columns.
        crosses: Pairs of column names, for interaction features.
        missing: "indicator" encodes a table's missing values as a level, or as the first chunk's
            mean and a 0/1 feature. By default they are an error.
        base: A dict from unpenalized categorical columns to their reference levels.
        init: The model to warm-start from: a result, or `(coef, intercept)`.
        batch_size: For an optimizer, the rows per step. None takes one step per chunk.
        order: For an optimizer, the row order within a chunk: "shuffle", "sequential" or
            "replacement".
        standardize: Whether an optimizer with a learning rate steps in centered, scaled columns.
        average: For an optimizer, report the mean of the iterates: of all of them (True), or of
            those after this many steps.
        clip_norm: For an optimizer, the maximum norm of each batch's gradient.
        seed: The seed of the row order.

    Raises:
        TypeError: A keyword is unknown, or has the wrong type.
        ValueError: A keyword's value is invalid, or requires all rows before training.
    """

    @expand_signature(TrainerKeywords)
    def __init__(
        self,
        loss: LossLike = "squared",
        classes: Iterable[Any] | None = None,
        *,
        hash_bits: int | None = None,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        if unknown_names := settings.keys() - SETTING_NAMES:
            raise TypeError(
                f"Trainer takes no {min(unknown_names)}; its settings are {SETTING_NAMES}"
            )
        self._settings = Settings.from_keywords(loss, {**settings, "threads": 1})
        self._settings.loss = trainer_inputs.resolve_stream_loss(self._settings)
        trainer_inputs.check_stream_settings(self._settings)
        if hash_bits is not None:
            check_hash_bits(hash_bits)
        self._hash_bits = hash_bits
        initial_model = self._settings.init if isinstance(self._settings.init, Result) else None
        if initial_model and classes is None:
            self._classes = initial_model.classes
        else:
            self._classes = trainer_inputs.validate_declared_classes(classes, self._loss)
        is_hashed = hash_bits or (
            initial_model and trainer_inputs.get_hash_bits(initial_model.schema)
        )
        if self._settings.base and is_hashed:
            raise ValueError(
                "base cannot be combined with hash_bits: hashed levels share their coefficients, "
                "so none can be a reference level"
            )
        self._input_spec = InputSpec()
        if initial_model:
            # `initial_model` fixes the order of multiple targets, but not a single target's name.
            target_names = initial_model.target_names if len(initial_model.target_names) > 1 else ()
            self._input_spec = InputSpec(initial_model.requires_offset, target_names)
        self._vocabulary: Vocabulary | None = None  # None unless the chunks are tables.
        self._small_chunk_encoder: SmallChunkEncoder | None = None
        self._model: PartialModel | None = None  # None before the first chunk.
        self._row_processor: RowProcessor | None = None  # Created for the first dict row.
        self._template: Result | None = None  # A model whose parameters are placeholders.
        self._totals = StreamTotals()
        self._history = History(max_length=MAX_HISTORY_LENGTH)
        self._cached_result: Result | None = None
        self._lock = threading.RLock()

    def partial_fit(
        self,
        X: Features,
        y: Targets,
        sample_weight: RowValues | None = None,
        offset: RowValues | None = None,
    ) -> Self:
        """Update the model on one chunk. After an error or an interrupt, the trainer is unchanged.

        Args:
            X: The chunk's rows: an array, a sparse matrix, a table, or one row as a dict.
            y: The labels or targets, or the names of the columns of X that contain them. For
                one dict row, also a number.
            sample_weight: A weight for each row, or the name of a column of X.
            offset: A value to add to each row's score, or the name of a column of X. After a chunk
                with an offset, every chunk requires one. Pass 0 for none.

        Returns:
            The trainer itself.

        Raises:
            ValueError: The chunk is invalid, or does not match the earlier chunks.
            DivergenceError: The optimizer's learning rate is too large.
        """
        with self._lock:
            start_time = time.perf_counter()
            y = wrap_scalar_target(X, y)
            has_row_values = (
                sample_weight is not None or offset is not None or self._input_spec.requires_offset
            )
            if has_row_values or not (
                self._process_row(X, y, start_time) or self._process_small_chunk(X, y, start_time)
            ):
                with np.errstate(all="ignore"):
                    self._process_inputs(Inputs(X, y, sample_weight, offset), start_time)
        return self

    def decision_function(self, X: Features, offset: RowValues | None = None) -> np.ndarray:
        """Compute the linear scores of the current model, like `Result.decision_function`.

        Args:
            X: Rows with the columns of the training chunks.
            offset: A value to add to each row's score, if the chunks had one.

        Returns:
            An array of shape (rows,) or (rows, outputs).
        """
        if (z := self._compute_row_scores(X, offset)) is not None:
            return z
        return self._call_model_method(Result.decision_function, X, offset)

    def predict(self, X: Features, offset: RowValues | None = None) -> np.ndarray:
        """Predict with the current model, like `Result.predict`.

        Args:
            X: Rows with the columns of the training chunks.
            offset: A value to add to each row's score, if the chunks had one.

        Returns:
            A label for each row from a classifier, and otherwise the predicted targets.
        """
        if (z := self._compute_row_scores(X, offset)) is not None and self._template:
            return self._template._convert_to_predictions(z)
        return self._call_model_method(Result.predict, X, offset)

    def predict_proba(self, X: Features, offset: RowValues | None = None) -> np.ndarray:
        """Predict class probabilities with the current model, like `Result.predict_proba`.

        Args:
            X: Rows with the columns of the training chunks.
            offset: A value to add to each row's score, if the chunks had one.

        Returns:
            An array with a row for each row of X, and a column for each of `classes`.
        """
        loss = self._settings.loss
        z = self._compute_row_scores(X, offset) if isinstance(loss, MarginLoss) else None
        if z is not None and type(loss) is Logistic and z.ndim == 1:
            return compute_logistic_probabilities(loss, z.item())
        if z is not None and self._template:
            return self._template._convert_to_probabilities(z)
        return self._call_model_method(Result.predict_proba, X, offset)

    @property
    def classes(self) -> np.ndarray | Any:
        """A classifier's labels. None for a regressor, or until the labels are known."""
        return self._classes

    @property
    def rows(self) -> int:
        """The number of rows in all processed chunks."""
        return self._totals.row_count

    @property
    def progressive_loss(self) -> float:
        """The weighted mean of each row's loss before its update, which estimates the test loss."""
        totals = self._totals
        return totals.loss_sum / totals.weight_sum if totals.weight_sum else math.nan

    @property
    def result(self) -> Result:
        """The current model. Its `history` is the progressive loss of each chunk."""
        with self._lock:
            if self._model is None:
                raise ValueError("the trainer has no model yet: call partial_fit with some rows")
            if self._cached_result is None:
                self._cached_result = trainer_result.make_result(
                    self._model.learner,
                    self._vocabulary,
                    self._input_spec,
                    self._history,
                    self.rows,
                )
            return self._cached_result

    def save(self, path: archive.PathLike) -> None:
        """Write the trainer to a file. After `fastgd.load`, training resumes bit for bit.

        Args:
            path: The file to write. An existing file is replaced atomically.

        Raises:
            TypeError: A setting cannot be stored, such as a function as the learning rate.
        """
        archive.save(path, self)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            fitted_state = None
            if self._learner:
                fitted_state = FittedState(
                    self.result, self._totals, self._learner, self._vocabulary
                )
            return trainer_state.serialize_state(
                self._settings, self._hash_bits, self._classes, fitted_state
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = trainer_state.copy_state(state)
        Trainer.__init__(self, **state["settings"])
        if state["result"] is None:
            self._classes = state["classes"]
            return
        result, totals, learner, vocabulary = trainer_state.restore_fitted_state(
            state, self._settings
        )
        self._set_learner(learner, result.classes, vocabulary)
        self._input_spec = get_input_spec(result)
        self._totals = totals
        self._cached_result = result
        for loss, seconds in zip(result.history.tolist(), result.times.tolist(), strict=True):
            self._history.add_objectives([loss], seconds)

    def __repr__(self) -> str:
        optimizer = self._settings.optimizer
        return f"Trainer(loss={self._loss}, optimizer={optimizer!r}, rows={self.rows})"

    @property
    def _learner(self) -> Learner | None:
        return self._model.learner if self._model else None

    @property
    def _loss(self) -> Loss:
        return self._settings.loss

    def _get_row_processor(self) -> RowProcessor | None:
        """Return the processor for dict rows, or None if the stream does not support one."""
        vocabulary = self._vocabulary
        if (
            self._row_processor is None
            and self._model
            and vocabulary
            and RowEncoder.supports_vocabulary(vocabulary)
            and not vocabulary.initial_schema.offset
        ):
            self._row_processor = RowProcessor(vocabulary, self._model, self._small_chunk_encoder)
        return self._row_processor

    def _compute_row_scores(self, X: Any, offset: Any) -> np.ndarray | None:
        """Return the scores of `X`, or None unless it is one dict row without an `offset`."""
        with self._lock:
            if self._cached_result or offset is not None or self._input_spec.requires_offset:
                return None
            if (row := read_row(X)) is None or not (processor := self._get_row_processor()):
                return None
            return processor.compute_scores(row)

    def _call_model_method(self, method: Callable[..., Any], X: Any, offset: Any) -> np.ndarray:
        """Return `method(self.result, X, offset)`, without computing `self.result` if possible."""
        with self._lock:
            arguments = None
            needs_result = self._cached_result or self._settings.base
            if self._model and self._template and not needs_result:
                template = set_input_spec(self._template, self._input_spec)
                arguments = trainer_predictions.restrict_model(
                    template, self._model, self._vocabulary, X, offset
                )
            arguments = arguments or (self.result, X, offset)
        return method(*arguments)

    def _process_small_chunk(self, X: Any, y: Any, start_time: float) -> bool:
        """Update the model if `X` and `y` are small, valid arrays. Return whether they are."""
        encoder = None if self._vocabulary else self._small_chunk_encoder
        if self._model and encoder and (block := encoder.encode_chunk(X, y)):
            self._record_chunk(block, self._model.process_chunk(block), start_time)
            return True
        return False

    def _process_row(self, X: Any, y: Any, start_time: float) -> bool:
        """Update the model if `X` is one dict row that fits the learner. Return whether it does."""
        if (row := read_row(X)) is None or not (processor := self._get_row_processor()):
            return False
        if type(y) is str and self._input_spec.target_names == (y,):
            y = [row.get(y)]
        if (loss := processor.learn_row(row, y)) is None:
            return False
        self._record_chunk(processor.block, loss, start_time)
        return True

    def _process_inputs(self, raw_inputs: Inputs, start_time: float) -> None:
        """Validate and encode the chunk `raw_inputs`, and update the model.

        On failure, remove the chunk's new levels from the vocabulary.
        """
        trainer_inputs.check_single_chunk(raw_inputs.X)
        init_schema = getattr(self._settings.init, "schema", None)
        schema = self._vocabulary.initial_schema if self._vocabulary else init_schema
        # Only `target_names` persists between chunks. `sample_weight` is passed with each chunk.
        if len(target_names := self._input_spec.target_names) > 1:
            raw_inputs = raw_inputs._replace(spec=InputSpec(target_names=target_names))
        inputs = raw_inputs.resolve_columns(schema)
        if trainer_inputs.is_empty_chunk(inputs):
            return
        self._input_spec.check_offset(inputs.offset)
        classes = self._classes
        if classes is None and self._loss.classifies:
            classes = trainer_inputs.infer_classes(inputs, self._loss)
        preparer = ChunkPreparer(self._settings, classes, self._learner, self._vocabulary)
        vocabulary = preparer.select_vocabulary(
            inputs, raw_inputs.offset_name, schema, self._hash_bits
        )
        input_spec = self._input_spec.merge(raw_inputs.infer_spec())
        previous_column_count = vocabulary.column_count if vocabulary else 0
        loss_sum = None
        try:
            block = preparer.encode_chunk(inputs, vocabulary)
            if not len(block.weight) or block.weight.any():
                learner = preparer.select_learner(block, vocabulary, previous_column_count)
                if vocabulary and (learner, vocabulary) != (self._learner, self._vocabulary):
                    trainer_result.check_feature_settings(learner, vocabulary)
                model = self._model if learner is self._learner else None
                loss_sum = (model or learner).process_chunk(block)
                self._set_learner(learner, classes, vocabulary)
                self._input_spec = input_spec
                self._record_chunk(block, loss_sum, start_time)
        finally:
            if vocabulary and loss_sum is None:
                vocabulary.truncate_columns(previous_column_count)

    def _set_learner(
        self, learner: Learner, classes: np.ndarray | None, vocabulary: Vocabulary | None
    ) -> None:
        """Store `learner`, `classes` and `vocabulary`, and set `settings.init` to None."""
        if learner is self._learner:
            return
        has_one_target = learner.output_count == count_outputs(classes, 1)
        self._small_chunk_encoder = None
        if has_one_target and self._settings.class_weight is None:
            self._small_chunk_encoder = SmallChunkEncoder(self._loss, classes, learner.column_count)
        self._template = trainer_predictions.make_template(self._loss, classes, learner)
        self._row_processor = None
        self._model = PartialModel(learner)
        self._classes = classes
        self._vocabulary = vocabulary
        self._settings.init = None

    def _record_chunk(self, block: Block, loss_sum: float, start_time: float) -> None:
        """Add `block` and `loss_sum` to the totals and history, and clear the cached result."""
        weight_sum = block.weight.sum().item() if len(block.weight) else len(block.y)
        totals = self._totals
        self._totals = StreamTotals(
            totals.row_count + len(block.y),
            totals.loss_sum + loss_sum,
            totals.weight_sum + weight_sum,
        )
        self._cached_result = None
        seconds = self._history.seconds + time.perf_counter() - start_time
        self._history.add_objectives([loss_sum / weight_sum], seconds)
