"""Stand-in checkpoints, and checks of a build or a machine."""
