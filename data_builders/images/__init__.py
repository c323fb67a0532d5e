"""The one image reader, and the images of a build and of a built file."""
