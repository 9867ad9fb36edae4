"""The input pipeline, from dataset files to training batches. No module here imports JAX."""
