"""What a run writes: its folder, checkpoints, model files and logs."""
