"""These benchmarks measure speed and memory. docs/speed.md has their method and results."""
