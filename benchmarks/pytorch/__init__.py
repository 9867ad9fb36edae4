"""The PyTorch baselines. Their networks share no code with attnseg."""
