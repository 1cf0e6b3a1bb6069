"""The objective function on a data set, with its derivatives."""
