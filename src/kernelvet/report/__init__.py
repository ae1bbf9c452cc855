"""Findings and verdicts, and their forms: JSON and the terminal."""
