"""The machine under a run: devices, ranks, generators, memory and signals."""
