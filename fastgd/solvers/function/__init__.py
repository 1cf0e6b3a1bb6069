"""The solvers of `minimize`, which finds a local minimum of a user's function.

arguments.py validates the arguments, and settings.py derives the problem from them. layout.py and
objective.py convert the function to one of a flat vector, which evaluator.py evaluates on any rows.
run.py runs a solver (full_batch.py, mini_batch.py or quasi_newton.py) under the driver, results.py
builds the result, and convergence.py tests the final point.
"""
