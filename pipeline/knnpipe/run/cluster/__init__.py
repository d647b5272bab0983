"""Running a job on a Dask cluster.

Tasks depend on no futures. They read the sources and hand their work on through the run's folder,
so the scheduler holds one task for each thread however large the job, and a lost worker takes
nothing with it but the tasks that it was running.

    connecting   finding the client, and choosing whether to use it
    pool         the workers: checking them, and getting tasks' outcomes back
    dealing      which band and which train rows the next task gets. No I/O
    runner       the loop that joins those two
    assignments  a task, as a worker runs it
    envelope     the little that the scheduler has to import
"""
