"""From YAML to validated, frozen settings. Dicts stop here."""
