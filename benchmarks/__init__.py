"""Speed, memory and quality, measured beside the peers. See ``docs/benchmarks/index.md``."""
