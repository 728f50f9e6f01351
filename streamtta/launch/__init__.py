"""This package checks a scenario, and starts its runs: in this process, in several, or on Slurm."""
