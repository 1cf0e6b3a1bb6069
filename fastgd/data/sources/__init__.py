"""Sources of row blocks: memory, chunk iterables, memory maps, Parquet files and Dask."""
