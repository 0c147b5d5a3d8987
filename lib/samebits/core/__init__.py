"""What every other part builds on: bits, files, child processes, the machine and verdicts."""
