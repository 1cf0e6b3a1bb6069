"""`summarize`: validate the arguments of `Result.summary`, and run the analysis for the model."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from fastgd.data.inputs import Inputs
from fastgd.inference.absorbed_analysis import AbsorbedAnalysis
from fastgd.inference.cluster_labels import normalize_clusters
from fastgd.inference.direct_analysis import DirectAnalysis
from fastgd.inference.listing import make_listing
from fastgd.inference.options import Arguments, get_unsupported_reason, resolve_options
from fastgd.inference.reading import Model, Reader
from fastgd.inference.softmax_analysis import SoftmaxAnalysis
from fastgd.inference.summary import Summary
from fastgd.runtime.thread_pool import use_thread_count

# Up to this parameter count, BLAS runs on one thread: its busy-waiting threads would delay the data
# passes by more than they accelerate the factorizations.
_MAX_SERIAL_PARAMETERS = 500


def summarize(result: Any, inputs: Inputs, arguments: Arguments) -> Summary:
    """Return the `Summary` of the fitted `result` on its training `inputs`, for `arguments`."""
    if unsupported_reason := get_unsupported_reason(result):
        raise ValueError(f"summary() does not support this model: {unsupported_reason}")
    has_intercept = result.has_intercept
    if has_intercept is None:
        has_intercept = bool(np.any(result.intercept))
    listing = make_listing(result, has_intercept, arguments.absorb)
    options = resolve_options(result, inputs.cluster is not None, arguments)
    model = Model(
        loss=result.loss,
        classes=result.classes,
        schema=result.schema,
        parameters=np.concatenate([result.coef, [result.intercept]]),
        has_intercept=has_intercept,
        separating_directions=result.separating_directions,
    )
    analysis_class: Any = DirectAnalysis
    if listing.absorbed_names:
        analysis_class = AbsorbedAnalysis
    elif result.coef.ndim > 1:
        analysis_class = SoftmaxAnalysis
    should_limit_blas_threads = (
        analysis_class is not DirectAnalysis or len(model.parameters) <= _MAX_SERIAL_PARAMETERS
    )
    with (
        np.errstate(all="ignore"),
        use_thread_count(options.threads) if options.threads else nullcontext(),
    ):
        if inputs.cluster is not None:
            inputs = inputs._replace(cluster=normalize_clusters(inputs))
        has_frequencies = options.weight_type == "frequency"
        reader = Reader(model, inputs, arguments.class_weight, has_frequencies, options.threads)
        with reader.limit_blas_threads() if should_limit_blas_threads else nullcontext():
            return analysis_class(result, reader, options, listing).build_summary()
