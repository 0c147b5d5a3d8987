"""The work of each command, and what the commands share: the receipt, the solo guard and the suites' runner."""
