"""Confinement of a runner. docs/security.md has the threat model.

The judge prepares a `scratch` folder, an `environment` and a `view` of the files, and watches the runner's `usage`.
The zygote's fork becomes a `keeper`, whose child puts on the `layers` and then serves.
"""
