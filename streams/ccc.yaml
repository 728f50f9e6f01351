# One published run of CCC (Press et al., 2023), played in the order of its shards.
root: data/ccc
domains:
  # To stream it, set `root` to the run's URL, and `shards` to "serial_{00000..99999}.tar".
  ccc: {shards: serial_*.tar}
sequence: [ccc]
order: stored
