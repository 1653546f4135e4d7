"""What was read, and whether it is the task that the user meant."""
