"""The positive controls. These files are read as text and judged, never imported.

`tasks` has the plainly written references, and each other folder has one origin's kernels, named after their tasks.
"""
