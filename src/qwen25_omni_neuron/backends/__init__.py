"""Where graphs run. No back end holds model code."""
