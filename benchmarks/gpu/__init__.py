"""ropewalk timed beside its peers on one GPU. See benchmarks/README.md."""
