"""Input tables: every format is read into Arrow batches, and those into rows."""
