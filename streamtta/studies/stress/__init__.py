"""`stress` runs learners where adaptation is known to fail, and finds where each one breaks.

A *stress* is one way of making a stream hard, such as small batches. A *level* says how hard, such
as a batch size of 4. A *condition* is a stress at one level, and is run as a scenario of its own.

- `stressing` is the command.
- `base_scenario` and `base_stream` hold what the conditions take from the user's scenario.
- `stresses` defines each stress, and `builder` assembles the stream of each condition.
- `conditions` runs the conditions and reads their gains. `duration` says how long that will take.
- `search` looks for each learner's *breaking point*, the mildest level at which adapting hurts.
"""
