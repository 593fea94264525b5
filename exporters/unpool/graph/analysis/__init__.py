"""What can be shown about a graph's values without running it."""
