"""Checks a conversation, in any of the accepted spellings."""
