"""The loop and its step: GradCache, the optimizer, and the exchanges between workers."""
