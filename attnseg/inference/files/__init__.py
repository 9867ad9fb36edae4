"""Prediction from image files to mask files."""
