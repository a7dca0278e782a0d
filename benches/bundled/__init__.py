"""Training scripts for the models in python/veduta/bundled."""
