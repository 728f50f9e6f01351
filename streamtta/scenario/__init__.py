"""This package turns a scenario's YAML into validated, frozen settings."""
