"""What a job asks for, and reading it from a file."""
