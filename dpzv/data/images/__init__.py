"""Image data sets: their files, their pixels, and a client's features."""
