"""`search`: rank a grid of settings by cross-validation."""

from fastgd.api.search.grid_search import search

__all__ = ["search"]
