"""Runs and bundles: their directory layouts and versioned file formats."""
