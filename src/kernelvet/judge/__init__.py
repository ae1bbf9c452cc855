"""The trusted side: it runs the reference, sends probes to a runner, and compares what comes back."""
