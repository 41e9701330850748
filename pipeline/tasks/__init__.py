"""Tasks turn rows and earlier answers into requests, and answers into cells. They know nothing of shards."""
