"""Rules that reach the functions which a module calls: `ops`, `attention` and `per_call`."""
