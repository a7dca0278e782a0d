"""Discriminative patches (Yang et al. 2016): seeds, detectors, ranking and selection."""
