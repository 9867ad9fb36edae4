"""Benchmarks of attnseg, mostly against PyTorch. docs/performance.md describes the method."""
