"""The only threshold. It stands apart so that an audit's report can read it without importing torch."""

THRESHOLD = 8.0  # An element fails when its error is more than this many times its noise.
