"""What every route shares: the guard, errors, responses, WebSockets and metrics."""
