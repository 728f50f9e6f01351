"""This package analyses stored runs: it scores, reports and plots them. It never imports torch."""
