"""A study, `stress` or `tune`, answers one question by running many variants of a scenario."""
