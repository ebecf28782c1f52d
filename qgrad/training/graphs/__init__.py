"""`trainer.cuda_graph`: training steps as CUDA graphs."""
