"""What is known of a model, whoever runs it."""
