"""What went wrong in a run, from its record alone. Nothing here imports pandas or matplotlib."""
