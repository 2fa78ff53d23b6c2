"""Starting a run, in this process or on Ray Train, and mirroring it to MLflow."""
