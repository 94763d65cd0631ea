"""What every route shares: the guard, errors, responses, WebSockets, the log and metrics."""
