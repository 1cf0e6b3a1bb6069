"""Factorizations and linear solvers."""
