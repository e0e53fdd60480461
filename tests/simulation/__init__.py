"""A seeded simulation of the whole server, in one process.

The server's code runs unchanged on an imitation of the operating system:

    kernel.py       processes, their threads and the clock; the seed decides who runs next
    descriptors.py  sockets, epoll, poll and eventfd
    disk.py         what a power cut would leave of the data directory
    stand_ins.py    puts those in the place of the standard library's calls
    internals.py    all that the simulation knows of the server's inside, and the planted bugs

The test is written against RESP, settings and signals alone:

    scenario.py     rounds: clients work, a fault strikes, the server recovers, the checks run
    server.py       starts and stops the server, and watches its processes and its log
    clients.py      connections, and the history of what they sent and got
    operations.py   what clients ask, and what each request does to the model
    faults.py       what goes wrong
    checks.py       the promises
    ordering.py     the search for an order of operations that explains a history
    snapshots.py    reads the published snapshot
"""
