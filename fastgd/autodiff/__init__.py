"""`per_sample`: trace a NumPy function of one row, differentiate it, and generate its loops."""

from fastgd.autodiff.decorator import PerSample, per_sample

__all__ = ["PerSample", "per_sample"]
