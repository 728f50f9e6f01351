"""This package carries out one run in its folder, and resumes a run that was stopped."""
