"""Accuracy on the test splits."""
