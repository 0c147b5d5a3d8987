"""The checks that a subject gets, one module for each topic. `catalogue` lists them."""
