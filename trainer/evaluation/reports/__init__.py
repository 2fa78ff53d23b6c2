"""What an evaluation shows: the printed table, predictions.csv and report.html."""
