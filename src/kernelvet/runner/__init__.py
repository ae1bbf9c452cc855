"""The untrusted side: the process that runs a candidate, and the wire to it."""
