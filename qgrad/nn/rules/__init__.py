"""Rules and policies, and the plan of which layer gets which quantizers."""
