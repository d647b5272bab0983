"""Arrays in, neighbours out. Nothing here reads, writes or starts a thread.

x² + y² − 2xy turns distances into a matrix product, but it cancels. So it only *screens*: it
proves that a pair cannot be among the k nearest. Every other pair is *rescored* directly in
float64 and offered to a heap. The answer therefore never depends on the screen, which is free to
use the cheapest arithmetic that has an error bound.

    band          the test rows held at once; threads pass blocks of train rows through it
    screen        the interface of tile_screens, tree_screen and direct_screen; choosing picks one
    frame         how screens see rows; codings packs them into words
    tiles         the kernel that goes through all pairs; instructions fits it to the CPU
    bound         the test that it applies; rough has the one for the tree and direct screens
    metrics       each metric's sum, and its part in that test
    rows          rows that are ready to be compared; scaling standardises them
    copies        spares the screens all but the first k copies of a row
    rescore       the direct distance, for the survivors
    heaps         the streaming top-k
    matrix        tiles of the full distance matrix
    simd          the vector operations that the kernels are written in
"""
