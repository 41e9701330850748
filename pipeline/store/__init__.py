"""The run folder, and what makes two runs the same run."""
