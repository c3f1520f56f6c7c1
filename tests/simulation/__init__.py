"""A seeded simulation that combines faults at random, and judges the buffer from outside.

    python -m tests.simulation --seeds 2000 --jobs 2
    python -m tests.simulation --first 17 --seeds 1 --steps 100

The driver, which has no threads and opens no buffer:
    command     the options and the summary, which the delivery simulation shares
    scenario    a seed's settings, and payloads that say which entry they are
    walk        chooses the steps
    world       carries a step out, waits until all is still, and shows it to the oracle
    processes   starts, watches and ends the actors
    volume      the small file system, and the neighbour on it

The actors, which are real processes:
    actor       calls the public API, and notes each call in the `journal`
    faults      I/O errors, and signals in the middle of the store's work
    sabotage    broken buffers, to test the oracle

The oracle, which sees only the journal, the volume and /proc:
    books       every entry is accounted for, once; `records` has what it remembers
    room        nothing is dropped or refused while there is room, and the limits hold
    growth      restarts use up no descriptors, threads, files or memory

A seed fixes the settings and the choices. The kernel still schedules, so a race may need several runs.
"""
