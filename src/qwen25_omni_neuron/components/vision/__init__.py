"""The encoder of images and video."""
