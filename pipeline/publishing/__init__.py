"""One table that stays current: what a night changes in it, whether it may, and where the table is."""
