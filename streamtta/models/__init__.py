"""Networks, their checkpoints, and the one wrapper through which learners call them."""
