# These are the settings of mariodoebler/test-time-adaptation for CIFAR-10-C.
- source
- bn
- {method: tent, optimizer: adam, lr: 1e-3}
- {method: eata, optimizer: adam, lr: 1e-3, similarity_margin: 0.4, fisher_weight: 1}
- {method: roid, optimizer: adam, lr: 1e-3}
- {method: rmt, optimizer: adam, lr: 1e-3}
- method: cotta
  optimizer: adam
  lr: 1e-3
  restore_share: 0.01
  confidence_threshold: 0.92
  symmetric_loss: false
- rotta
- {method: adacontrast, strong_view: light, head_lr_factor: 1}
- {method: cng-sfda, strong_view: light}
