"""Run folders, and all that is computed from them. Nothing here imports torch."""
