"""A whole job on a virtual clock, with faults at any moment. A seed decides everything that happens.

Real: the planner, the mailbox, the Kubernetes observation, the stored form of the status, the agent's transitions,
`Progress`, the rendezvous, and the choice of a snapshot and of Pathways' slices.
Modelled: Kubernetes, the network, the two loops that do the I/O, the trainers, the checkpoint directory, and the
Pathways head. Each module says what its model leaves out.

`python -m tests.support.simulation multicontroller 17` prints the trace of one seed, and `... 0 1000` tries many.
"""
