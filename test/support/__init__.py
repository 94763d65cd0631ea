"""Helpers and doubles that the tests share."""
