"""Train a dual encoder."""
