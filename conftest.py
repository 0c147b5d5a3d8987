"""Lets pytest run in a bare checkout, where no entry point loads the plugin."""

pytest_plugins = ["samebits.jobs.suites.plugin"]
