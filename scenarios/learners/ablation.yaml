# Each row of CNG-SFDA's Table 6 adds one loss, so each learner here removes one from the one above.
# The last two are Table 9, which changes how mix-up is weighted.
- &whole {method: cng-sfda}
- &instance {<<: *whole, name: with-instance, prototype_weight: 0}
- &diversity {<<: *instance, name: with-diversity, instance_weight: 0}
- &compactness {<<: *diversity, name: with-compactness, diversity_weight: 0}
- &clean {<<: *compactness, name: with-clean, compactness_weight: 0}
- {<<: *clean, name: pseudo-labels, clean_probability: none}
- {<<: *whole, name: unweighted, mixup_weighting: none}
- {<<: *whole, name: linear, mixup_weighting: linear}
