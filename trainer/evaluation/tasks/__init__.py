"""The tasks of `trainer.evaluate`, one to a file. `trainer.evaluation.registry` lists them."""
