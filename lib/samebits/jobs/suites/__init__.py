"""Runs the shipped pytest suites. pytest imports this package in everyone's runs, so it must stay light."""
