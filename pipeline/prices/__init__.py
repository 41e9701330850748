"""What the same requests would cost at a provider, with its cache and without."""
