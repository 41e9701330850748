"""`report.html` and `costs.parquet`."""
