"""This package runs one learner under its rules. It never sees the labels of a stream."""
