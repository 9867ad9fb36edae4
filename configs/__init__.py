"""Recipes: named configs, each of which overrides some of the defaults in `base.py`."""
