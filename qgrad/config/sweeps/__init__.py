"""Sweeps that come to a folder again, or from outside: each job's folder, and W&B's agent."""
