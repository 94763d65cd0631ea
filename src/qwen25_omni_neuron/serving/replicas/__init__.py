"""Several engines behind one address, on Ray Serve. Nothing else in the package imports Ray."""
