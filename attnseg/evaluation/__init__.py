"""Segmentation metrics, their confidence intervals, and the evaluation loop."""
