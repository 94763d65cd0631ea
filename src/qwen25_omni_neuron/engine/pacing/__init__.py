"""When a listener's sound is due, and whether the work for it can be done in time. It has no tensor."""
