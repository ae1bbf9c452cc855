"""Many kernels at a time: their sources, the workers, the stored rows, the report and the defences."""
