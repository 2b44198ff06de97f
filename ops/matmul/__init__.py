"""Matrix products of a few rows, whose time goes to reading the weights."""
