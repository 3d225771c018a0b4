"""Checks a solution against a problem: `burnish check`."""
