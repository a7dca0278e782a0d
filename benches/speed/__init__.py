"""Timing comparisons. Each suite has a `generate_comparisons`, which run.py calls."""
