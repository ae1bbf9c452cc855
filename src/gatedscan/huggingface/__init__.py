"""Runs the recurrent layers of Hugging Face transformers through the members. docs/transformers.md is the manual."""
