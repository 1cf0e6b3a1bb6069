"""Standard errors, confidence intervals and likelihood statistics for `Result.summary`."""

from fastgd.inference.analysis import summarize
from fastgd.inference.summary import Summary

__all__ = ["Summary", "summarize"]
