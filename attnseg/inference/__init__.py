"""Running a trained model: the forward pass, batching, tiling and test-time augmentation."""
