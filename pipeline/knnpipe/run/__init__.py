"""From options to a finished result: the only package that schedules work.

Its modules, in the order in which a run meets them:

    execute    the steps of a run
    job        the opened and checked inputs
    machine    the memory and cores on offer
    plan       pure arithmetic: the sizes of bands and blocks that fit; reading does it for reads
    preparing  the classes, and the work of earlier runs
    runner     what runs tasks: local, or cluster
    tasks      what happens to a band: search, look up labels (labelling), vote, write
    threads    Dask graphs that stream a source through one process's threads
    resuming   saving and restoring a band
"""
