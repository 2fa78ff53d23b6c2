"""What a study reports: estimates, tables, plots and pages."""
