"""Reading tensor files, hashing files and writing them atomically."""
