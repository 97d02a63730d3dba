"""The models, tables and requests that the benchmarks run."""
