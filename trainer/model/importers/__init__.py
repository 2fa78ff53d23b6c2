"""Other libraries' checkpoints, converted into our dual encoder."""
