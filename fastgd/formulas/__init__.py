"""The array form of every built-in loss and optimizer, for NumPy and other Array API libraries.

The NumPy reference and the fits on devices use these formulas. They share no code with the scalar
formulas that Numba compiles. They never read an array's values in Python, which would synchronize
a device.
"""
