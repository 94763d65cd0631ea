"""The stages of a request. Each is a generator that reads one channel, yields calls, and writes the next."""
