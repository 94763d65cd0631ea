"""What every route shares: the guard, errors, responses and metrics."""
