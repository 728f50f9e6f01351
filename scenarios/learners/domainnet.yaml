# The defaults are the continual benchmark's for DomainNet-126. The last two are scored after
# their update, as in the CNG-SFDA paper's Table 7.
- source
- bn
- tent
- eata
- sar
- cotta
- rotta
- rmt
- roid
- {method: adacontrast, score: after}
- {method: cng-sfda, score: after}
