"""From a scenario's runs down to a learner's steps. It owns labels, domain names and the clock."""
