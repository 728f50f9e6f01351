"""`Answer` lives in `rules`."""

from streamtta.adapt.rules import Answer as Answer
