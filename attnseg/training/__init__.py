"""Training: objectives, optimizers, the compiled step, and the loop that runs and resumes it."""
