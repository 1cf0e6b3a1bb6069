"""Kernels for the steps of an optimizer."""
