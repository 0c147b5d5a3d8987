"""The receipt of a run, and its JUnit and HTML forms."""
