"""Other people's kernels as subjects, one module for each library."""
