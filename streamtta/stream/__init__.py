"""What arrives when: a stream's definition, its plan for one seed, and the loader of the plan."""
