"""MLflow: which store is in use, and the mirror that keeps it up to date."""
