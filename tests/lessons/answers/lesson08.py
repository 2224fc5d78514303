from labkit.lessons.task import Right, Wrong

_READ = "total = tile[0]\n    cuda.syncthreads()"

ANSWERS = {
    "08-twice": [
        Right((_READ, "tile[t] = value"), ("total = tile[0]", "cuda.syncthreads()\n    tile[t] = value")),
        Wrong(_READ, "cuda.syncthreads()\n    total = tile[0]", "race"),
    ],
    "08-banks": [
        Wrong("(2, 64)", "(64, 2)", "out of range"),
    ],
    "08-scan": [
        Right("(1, 2, 4, 8, 16)", "(16, 8, 4, 2, 1)"),
        Wrong("lane >= reach", "True", "Wrong values"),
    ],
    "08-backward": [
        Wrong("    total = block_sum(total)\n", "", "Wrong values"),
    ],
}
