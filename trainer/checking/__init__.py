"""What `unireco check --model` finds in a model's features: near copies, and doubtful labels and captions."""
