"""Threads, progress, clusters, validation and errors."""
