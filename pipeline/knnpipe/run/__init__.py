"""From options to a finished result: the only package that schedules work.

Its modules, in the order in which a run meets them:

    execute    the steps of a run
    opening    from options to a job, which has columns of labels, axes and perhaps splits
    plan       pure arithmetic on the job's shape and the machine; reading does it for reads
    preparing  the classes, the scaler, and the work of earlier runs
    delivery   doing the work, and handing over the result
    runner     what runs tasks: local, or cluster
    threads    runs Dask graphs on one process's threads; streaming makes those that read a source
    searching  a band's search; resuming saves and restores it
    finishing  its votes and writes; labelling looks up the labels
    matrix     the full distance matrix, in place of those two
    summary    what the run reports

`convert` is converting, copying and exporting; `make-data` is example_data.
"""
