# CNG-SFDA's Table 6 adds one part in each row, and its Table 9 changes the mix-up's weights.
- &whole {method: cng-sfda}
- &instance {<<: *whole, name: with-instance, prototype_weight: 0}
- &diversity {<<: *instance, name: with-diversity, instance_weight: 0}
- &compactness {<<: *diversity, name: with-compactness, diversity_weight: 0}
- &clean {<<: *compactness, name: with-clean, compactness_weight: 0}
- {<<: *clean, name: pseudo-labels, clean_probability: none}
- {<<: *whole, name: unweighted, mixup_weighting: none}
- {<<: *whole, name: linear, mixup_weighting: linear}
