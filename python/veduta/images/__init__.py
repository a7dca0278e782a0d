"""Decoding photos to upright 8-bit pixels."""
