"""From options to a finished result: the only package that schedules work.

job        the opened and checked inputs
machine    the memory and cores on offer
plan       pure arithmetic: the sizes of bands, blocks and reads that fit
threads    Dask graphs that stream a source through local threads
tasks      what happens to a band: load, search, look up labels, vote, write
execute    the steps of a run, in order
"""
