"""Data that an earlier release stored is upgraded here, once, as it is read.

The rest of the package knows only today's formats. Each function takes plain stored content and
returns it in today's format. The first release is commit d952483, and the second is 8e4625a.
"""
