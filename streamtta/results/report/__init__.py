"""This package lays scores out as tables, for the terminal, Markdown, CSV, LaTeX and HTML.

Start with `reporting`, which puts a report together.
"""
