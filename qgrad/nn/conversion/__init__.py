"""Carrying a policy out on a model, taking it back, and reporting what it covers."""
