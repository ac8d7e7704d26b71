"""Puts, gets, collectives and a store, all at once on three test hosts, under seeded faults.

It goes in rounds. In each, every worker keeps a thread busy with each kind of call while faults
strike. Every byte is checked, and every error must be explained by a fault of that round.

In a *hurried* round, calls have short deadlines and nothing heals until the unharmed workers have
returned, so a call that ignores its deadline hangs. In a *patient* round the faults heal by
themselves, and no call may time out. A *calm* round has no fault, and so no error.

The seed fixes the faults, their victims and the values, but not how the processes interleave.
"""
