"""Planning a round: rows to requests, in the order of their prefix tree, cut into shards."""
