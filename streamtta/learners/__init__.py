"""The methods, one to a file. Importing this package registers them all."""

from streamtta.learners import (  # noqa: F401
    aad,
    adacontrast,
    bn,
    cng_sfda,
    cotta,
    eata,
    lame,
    rmt,
    roid,
    rotta,
    sar,
    shot,
    source,
    tent,
    ucon_sfda,
)
