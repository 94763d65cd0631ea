"""Projects the time on one trn2 chip from the graphs' costs and published timings. Nothing is measured."""
