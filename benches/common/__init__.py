"""Datasets, baselines, timing and table output that several benchmarks use."""
