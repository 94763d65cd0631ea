"""Opens an item's bytes: a path, a URL, a data URL or a file object."""
