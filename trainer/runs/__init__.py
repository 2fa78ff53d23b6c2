"""The run folder, and the callbacks that fill it: the log, checkpoints and the best model."""
