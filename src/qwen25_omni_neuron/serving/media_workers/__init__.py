"""The processes that decode clients' media."""
