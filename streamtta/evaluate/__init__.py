"""This package feeds a stream to an adapter and grades it. It keeps the labels to itself."""
