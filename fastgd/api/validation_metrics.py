"""The `metrics` of `fit`, computed on the validation rows after each epoch."""

import warnings

from fastgd.api.predictions import Predictions
from fastgd.api.scoring import ModelMetric, PredictionMetric, infer_sign, select_metric
from fastgd.data.dataset import Dataset
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.stopping import needs_metric_sign


class ValidationMetrics:
    """The resolved `settings.metrics` of a fit on `data`. Without `validation`, they are NaN.

    Attributes:
        signs: The value of `Epoch.metric_signs`.
    """

    def __init__(self, data: Dataset, validation: Dataset | None, settings: Settings) -> None:
        self.data = data
        self.validation = validation
        self.metrics = {
            name: select_metric(scoring, [settings.loss], is_held_out=True, argument_name="metrics")
            for name, scoring in settings.metrics.items()
        }
        self.signs = {name: metric.sign for name, metric in self.metrics.items()}
        self.scored_data: Dataset | None = None  # The validation rows, without class weights.
        prediction_metrics = {
            name: metric
            for name, metric in self.metrics.items()
            if isinstance(metric, PredictionMetric)
        }
        if validation and prediction_metrics:
            load_unweighted = validation.load_without_class_weights
            self.scored_data = (load_unweighted() if load_unweighted else None) or validation
            for name, metric in prediction_metrics.items():
                self._prepare_metric(name, metric, self.scored_data, settings)

    def compute_values(self, model: Result) -> dict[str, float]:
        """Return each metric of `model`, by name. All share one pass for the predictions."""
        if self.validation is None:
            return {}
        predictions = self.scored_data and Predictions.from_result(model, self.scored_data)
        metric_values = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, ModelMetric):
                metric_values[name] = metric.compute(model, self.data, self.validation)
            elif predictions:
                metric_values[name] = metric.compute(predictions)
        return metric_values

    def _prepare_metric(
        self, name: str, metric: PredictionMetric, scored_data: Dataset, settings: Settings
    ) -> None:
        """Warn if `metric` ignores the weights, and infer its sign if `settings` monitors it."""
        if not metric.accepts_weights and scored_data.total_weight != scored_data.row_count:
            warnings.warn(
                f"the metric {name!r} does not accept sample_weight, so it is unweighted",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
        if not metric.sign and needs_metric_sign((*settings.stop, settings.learning_rate), name):
            self.signs[name] = infer_sign(metric, settings.loss, [scored_data])
