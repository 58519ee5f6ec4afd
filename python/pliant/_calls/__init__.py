"""Calls of compiled programs: their arguments, state, constants and results."""
