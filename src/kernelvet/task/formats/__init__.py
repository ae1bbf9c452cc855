"""Tasks in other benchmarks' formats. Each side is packed into one source, and checked like any other."""
