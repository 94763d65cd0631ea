"""`lower`: checks and costs the graphs without Trainium, and projects their speed."""
