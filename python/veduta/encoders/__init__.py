"""Encoders, which turn feature maps into one vector per photo."""
