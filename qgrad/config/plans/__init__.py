"""`qgrad plan`: from a command line to the runs that a plan needs, and to its experiment file."""
