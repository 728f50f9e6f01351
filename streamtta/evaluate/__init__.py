"""This package feeds a stream to an adapter, and grades its answers against the hidden labels."""
