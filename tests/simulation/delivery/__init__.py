"""A seeded simulation of a forwarder and a troubled receiver, judged by what docs/delivery.md promises.

    python -m tests.simulation.delivery --seeds 2000 --jobs 2
    python -m tests.simulation.delivery --first 17 --seeds 1 --requests 100

The driver:
    scenario    a seed's settings, faults and entries
    lockstep    one thread and one clock for everything, so that a seed always runs the same way
    receiver    decides the answer to each request
    world       pushes, restarts, sends and lets time pass
    sabotage    broken forwarders, to test the oracle

The oracle, which sees only pushes, requests, dead letters and a reopened buffer:
    books       nothing is lost, repeated or out of order; `records` has what it remembers
    blame       good entries become dead letters only as the docs allow
    pace        not too many requests, and no wait that is too long
"""
