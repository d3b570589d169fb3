"""The figures of docs/internals/benchmarks.md. `make bench` runs them; `make test` does not."""
