"""Compiled loops over preallocated arrays. They never validate, allocate or print.

The parameters `w` consist of the coefficients, the intercept, and zero padding up to a multiple of
eight. They are a vector for one output, and otherwise a matrix with a column for each output.
"""
