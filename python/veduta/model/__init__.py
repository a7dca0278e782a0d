"""The scene model: presets, training, prediction and attribution."""
