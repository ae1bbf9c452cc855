"""What is checked: the reference task, its size variants, the candidate, and one loader for each outside format."""
