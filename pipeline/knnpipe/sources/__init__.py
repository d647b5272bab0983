"""Every input as a shape, a dtype, a layout, "read rows a..b" and a fingerprint.

    source      that interface, and the groups and tables that hold sources
    opening     from a path, a glob or a Python object to arrays and groups
    datasets    from those to features and labels; shaping finds the axes, naming the columns
    features    which values count as features; labels does the same for labels

The formats are zarr_*, binary (.npy, .fvecs, .fbin), hdf5, python_arrays, and those that are
streamed: parquet, idx and text_table. anndata and variables know what AnnData and xarray mean by a
group, in whichever format. shards, cubes and converted make a source out of others.
"""
