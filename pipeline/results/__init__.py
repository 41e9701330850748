"""From stored answers to results, ledger and summary."""
