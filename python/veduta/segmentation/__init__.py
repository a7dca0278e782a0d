"""Semantic segmentation: region models for photos, and tiled scene models for mosaics."""
