"""The tasks that score a model, during training and after it. docs/evaluation.md has their protocols."""
