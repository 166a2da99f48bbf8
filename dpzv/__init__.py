"""Private vertical federated learning with forward passes only."""
