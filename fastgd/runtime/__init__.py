"""The thread pool, BLAS thread limits and progress reporting."""
