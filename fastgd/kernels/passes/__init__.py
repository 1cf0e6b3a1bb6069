"""Kernels that read rows: scores, gradients and Gram matrices."""
