"""Trainium, through NxD's `ModelBuilder` and `NxDModel`. This is the only code that needs the hardware."""
