"""OpenAI batch files: their requests in, and their responses out."""
