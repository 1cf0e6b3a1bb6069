"""Kernels for online learning, which processes each row of a stream once."""
