lang: py
description: Write 2 * x + y to out, and return it.
files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: reference.py, source: reference.py}
tests:
  - {size: 100, seed: 1}
  - {size: 257, seed: 2}
benchmarks:
  - {size: 4096, seed: 3}
