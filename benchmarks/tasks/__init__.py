"""Quality and cost of the kinds of task, on public data that the user supplies."""
