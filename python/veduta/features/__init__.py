"""Preprocessing, feature maps, and the fitted feature extractor."""
