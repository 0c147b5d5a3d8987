"""Turns a Result into the files of a receipt."""
