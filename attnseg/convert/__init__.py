"""Exports models as bundles, ONNX or StableHLO, and imports PyTorch checkpoints."""
