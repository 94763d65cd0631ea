"""The stages of one request. Each is a task that the scheduler advances a graph call at a time."""
