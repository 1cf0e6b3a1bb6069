"""Kernels that minimize quadratic and piecewise quadratic subproblems."""
