"""Layers, backbones, heads, and the `Segmenter` that combines a backbone with a head."""
