"""One module for each command. It holds a function of its own name, which `main` finds."""
