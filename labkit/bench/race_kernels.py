"""Ordinary kernels, written for a GPU with no thought of a CPU. race_kernels.cl has them in OpenCL C."""

import math

from numba import cuda, float32, int32

from labkit_kernels.annotations import Floats, Integers, Real

ZERO, HALF, ONE, TWO = float32(0), float32(0.5), float32(1), float32(2)
ALL_LANES = 0xFFFFFFFF
ROW_THREADS, SCANNED, SORTED, HEAD = 128, 256, 256, 32
ORBIT_STEPS, RAY_STEPS = 200, 64
SCORE_SCALE = float32(HEAD**-0.5)


@cuda.jit
def gelu(x: Floats, out: Floats) -> None:
    i = cuda.grid(1)
    if i < out.size:
        inner = x[i] * (float32(0.7978846) + float32(0.0356774) * x[i] * x[i])
        out[i] = HALF * x[i] * (ONE + math.tanh(inner))


@cuda.jit
def lookup(table: Floats, x: Floats, out: Floats) -> None:
    i, cells = cuda.grid(1), table.size - 1
    if i < out.size:
        scaled = x[i] * float32(cells)
        cell = max(0, min(int(scaled), cells - 1))
        share = scaled - float32(cell)
        out[i] = (ONE - share) * table[cell] + share * table[cell + 1]


@cuda.jit
def stencil(heat: Floats, out: Floats) -> None:
    """One step of diffusion. `heat` has a border of one cell."""
    j, i = cuda.grid(2)
    if i < out.shape[0] and j < out.shape[1]:
        around = heat[i, j + 1] + heat[i + 1, j] + heat[i + 1, j + 2] + heat[i + 2, j + 1]
        out[i, j] = float32(0.2) * (around + heat[i + 1, j + 1])


@cuda.jit(device=True)
def _over_block(scratch: Floats, value: Real, is_sum: bool) -> Real:
    me, active = cuda.threadIdx.x, ROW_THREADS
    scratch[me] = value
    cuda.syncthreads()
    while active > 1:
        active >>= 1
        if me < active:
            mine, other = scratch[me], scratch[me + active]
            scratch[me] = mine + other if is_sum else max(mine, other)
        cuda.syncthreads()
    result = scratch[0]
    cuda.syncthreads()
    return result


@cuda.jit
def softmax(rows: Floats, out: Floats) -> None:
    """A block for each row."""
    scratch, row, me = cuda.shared.array(ROW_THREADS, float32), cuda.blockIdx.x, cuda.threadIdx.x
    largest, total = float32(-math.inf), ZERO
    for i in range(me, rows.shape[1], ROW_THREADS):
        largest = max(largest, rows[row, i])
    largest = _over_block(scratch, largest, False)
    for i in range(me, rows.shape[1], ROW_THREADS):
        out[row, i] = math.exp(rows[row, i] - largest)
        total += out[row, i]
    total = _over_block(scratch, total, True)
    for i in range(me, rows.shape[1], ROW_THREADS):
        out[row, i] /= total


@cuda.jit
def rms_norm(rows: Floats, gains: Floats, out: Floats) -> None:
    """A warp for each row."""
    row, width, squares = cuda.grid(1) // 32, rows.shape[1], ZERO
    for i in range(cuda.laneid, width, 32):
        squares += rows[row, i] ** 2
    for bit in range(5):
        squares += cuda.shfl_xor_sync(ALL_LANES, squares, 1 << bit)
    inverse = ONE / math.sqrt(squares / float32(width) + float32(1e-6))
    for i in range(cuda.laneid, width, 32):
        out[row, i] = rows[row, i] * inverse * gains[i]


@cuda.jit
def gravity(bodies: Floats, out: Floats) -> None:
    """The pull on each body of all the others. A body is x, y, z and a mass."""
    me = cuda.grid(1)
    if me < len(bodies):
        x, y, z = bodies[me, 0], bodies[me, 1], bodies[me, 2]
        ax, ay, az = ZERO, ZERO, ZERO
        for other in range(len(bodies)):
            rx, ry, rz = bodies[other, 0] - x, bodies[other, 1] - y, bodies[other, 2] - z
            square = rx * rx + ry * ry + rz * rz + float32(0.05)
            pull = bodies[other, 3] / (square * math.sqrt(square))
            ax, ay, az = ax + pull * rx, ay + pull * ry, az + pull * rz
        out[me, 0], out[me, 1], out[me, 2] = ax, ay, az


@cuda.jit
def mandelbrot(reals: Floats, imaginaries: Floats, out: Integers) -> None:
    j, i = cuda.grid(2)
    if i < out.shape[0] and j < out.shape[1]:
        a, b, steps = ZERO, ZERO, 0
        for _ in range(ORBIT_STEPS):
            if a * a + b * b > float32(4):
                break
            a, b = a * a - b * b + reals[j], TWO * a * b + imaginaries[i]
            steps += 1
        out[i, j] = steps


@cuda.jit(device=True)
def _mix(a: Real, b: Real, share: Real) -> Real:
    return a + share * (b - a)


@cuda.jit(device=True)
def _bilinear(volume: Floats, i: int, j: int, k: int, v: Real, w: Real) -> Real:
    near = _mix(volume[i, j, k], volume[i, j, k + 1], w)
    return _mix(near, _mix(volume[i, j + 1, k], volume[i, j + 1, k + 1], w), v)


@cuda.jit
def trilinear(volume: Floats, points: Floats, out: Floats) -> None:
    n = cuda.grid(1)
    if n < out.size:
        i, j, k = int32(points[n, 0]), int32(points[n, 1]), int32(points[n, 2])
        u, v, w = points[n, 0] - float32(i), points[n, 1] - float32(j), points[n, 2] - float32(k)
        out[n] = _mix(_bilinear(volume, i, j, k, v, w), _bilinear(volume, i + 1, j, k, v, w), u)


@cuda.jit
def convolution(image: Floats, weights: Floats, out: Floats) -> None:
    """Of a (channels, height, width) image, with zeros around it."""
    x, y, feature = cuda.grid(3)
    channels, height, width = image.shape
    if y < height and x < width:
        size, total = weights.shape[2], ZERO
        for channel in range(channels):
            for dy in range(size):
                for dx in range(size):
                    i, j = y + dy - size // 2, x + dx - size // 2
                    if 0 <= i < height and 0 <= j < width:
                        total += weights[feature, channel, dy, dx] * image[channel, i, j]
        out[feature, y, x] = total


@cuda.jit
def transpose(matrix: Floats, out: Floats) -> None:
    """A block of 32 x 8 threads turns a 32 x 32 tile in shared memory."""
    tile = cuda.shared.array((32, 33), float32)
    lane, left, top = cuda.threadIdx.x, 32 * cuda.blockIdx.x, 32 * cuda.blockIdx.y
    for row in range(cuda.threadIdx.y, 32, 8):
        tile[row, lane] = matrix[top + row, left + lane]
    cuda.syncthreads()
    for row in range(cuda.threadIdx.y, 32, 8):
        out[left + row, top + lane] = tile[lane, row]


@cuda.jit
def scan(rows: Floats, out: Floats) -> None:
    """Hillis and Steele's running sums, with a thread for each element of a row."""
    sums, row, me = cuda.shared.array(SCANNED, float32), cuda.blockIdx.x, cuda.threadIdx.x
    total, reach = rows[row, me], 1
    while reach < SCANNED:
        sums[me] = total
        cuda.syncthreads()
        if me >= reach:
            total += sums[me - reach]
        cuda.syncthreads()
        reach *= 2
    out[row, me] = total


@cuda.jit
def sort(rows: Floats, out: Floats) -> None:
    """Batcher's bitonic network, with a thread for each element of a row."""
    keys, row, me = cuda.shared.array(SORTED, float32), cuda.blockIdx.x, cuda.threadIdx.x
    keys[me] = rows[row, me]
    cuda.syncthreads()
    run = 2
    while run <= SORTED:
        gap = run // 2
        while gap > 0:
            partner = me ^ gap
            if partner > me and (keys[me] > keys[partner]) == (me & run == 0):
                keys[me], keys[partner] = keys[partner], keys[me]
            cuda.syncthreads()
            gap //= 2
        run *= 2
    out[row, me] = keys[me]


@cuda.jit(device=True)
def _distance(x: Real, y: Real, z: Real) -> Real:
    """To a ball at (0, 0, 3), or to the rippled floor below it."""
    ball = math.sqrt(x * x + y * y + (z - float32(3)) ** 2) - ONE
    return min(ball, y + ONE + float32(0.1) * math.sin(TWO * x) * math.cos(TWO * z))


@cuda.jit
def ray_march(across: Floats, up: Floats, out: Floats) -> None:
    j, i = cuda.grid(2)
    if i < out.shape[0] and j < out.shape[1]:
        forward, depth = ONE / math.sqrt(across[j] ** 2 + up[i] ** 2 + ONE), ZERO
        for _ in range(RAY_STEPS):
            z = depth * forward
            gap = _distance(z * across[j], z * up[i], z)
            if gap < float32(1e-3) or depth > float32(20):
                break
            depth += gap
        out[i, j] = depth


@cuda.jit
def attention(queries: Floats, keys: Floats, values: Floats, out: Floats) -> None:
    """Causal, with a thread for each query, which rescales its sums as the largest score grows."""
    me, head = cuda.grid(2)
    query, mixed = cuda.local.array(HEAD, float32), cuda.local.array(HEAD, float32)
    for d in range(HEAD):
        query[d], mixed[d] = queries[head, me, d] * SCORE_SCALE, ZERO
    largest, total = float32(-math.inf), ZERO
    for other in range(me + 1):
        score = ZERO
        for d in range(HEAD):
            score += query[d] * keys[head, other, d]
        raised = max(largest, score)
        kept, weight = math.exp(largest - raised), math.exp(score - raised)
        largest, total = raised, kept * total + weight
        for d in range(HEAD):
            mixed[d] = kept * mixed[d] + weight * values[head, other, d]
    for d in range(HEAD):
        out[head, me, d] = mixed[d] / total
