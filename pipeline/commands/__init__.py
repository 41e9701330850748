"""What the command line and Python call: each takes a job and options, and gives a result."""
