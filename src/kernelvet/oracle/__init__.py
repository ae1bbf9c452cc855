"""What the right answer is, and how far from it an honest kernel may land.

`trace` records the reference's operations in its own dtype. `replay` runs them again in float64, with the rounding
errors that `rules` and `noise` allow each one. `expectation` turns the spread of those runs into a tolerance for
every element, and `compare` holds a candidate's outputs to it.
"""
