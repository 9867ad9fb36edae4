"""Defines, trains and tabulates studies: comparisons of several models under one protocol."""
