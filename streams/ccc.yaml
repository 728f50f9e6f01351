# One run of CCC (Press et al., 2023), whose stored order is the benchmark.
root: data/ccc
domains:
  ccc: {shards: serial_*.tar}
sequence: [ccc]
order: stored
