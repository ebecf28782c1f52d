"""An optimizer's buffers: which there are, which codec each gets, and what they hold."""
