"""What judges: subjects, the checks, and the audit of CUDA graphs. It never imports the code that is judged."""
