// race_kernels.py and the two matrix products of launch_kernels.py, statement for statement.
// Each takes its arrays, and then the sizes that race_contests.py lists.

#define IN global const float*
#define OUT global float*
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)
enum { TILE = 16, ROW_THREADS = 128, SCANNED = 256, SORTED = 256, HEAD = 32, ORBIT_STEPS = 200, RAY_STEPS = 64 };

kernel void gelu(IN x, OUT out, int count) {
  int i = get_global_id(0);
  if (i < count) {
    float inner = x[i] * (0.7978846f + 0.0356774f * x[i] * x[i]);
    out[i] = 0.5f * x[i] * (1 + tanh(inner));
  }
}

kernel void lookup(IN table, IN x, OUT out, int cells, int count) {
  int i = get_global_id(0);
  if (i < count) {
    float scaled = x[i] * cells;
    int cell = max(0, min((int)scaled, cells - 1));
    float share = scaled - cell;
    out[i] = (1 - share) * table[cell] + share * table[cell + 1];
  }
}

kernel void stencil(IN heat, OUT out, int height, int width) {
  int j = get_global_id(0), i = get_global_id(1), pitch = width + 2, centre = (i + 1) * pitch + j + 1;
  if (i < height && j < width) {
    float around = heat[centre - pitch] + heat[centre - 1] + heat[centre + 1] + heat[centre + pitch];
    out[i * width + j] = 0.2f * (around + heat[centre]);
  }
}

kernel void plain_matmul(IN a, IN b, OUT out, int inner, int width) {
  int x = get_global_id(0), y = get_global_id(1);
  float total = 0;
  for (int k = 0; k < inner; k++) total += a[y * inner + k] * b[k * width + x];
  out[y * width + x] = total;
}

kernel void tiled_matmul(IN a, IN b, OUT out, int inner, int width) {
  local float a_tile[TILE][TILE], b_tile[TILE][TILE];
  int x = get_global_id(0), y = get_global_id(1), tx = get_local_id(0), ty = get_local_id(1);
  float total = 0;
  for (int start = 0; start < inner; start += TILE) {
    a_tile[ty][tx] = a[y * inner + start + tx];
    b_tile[ty][tx] = b[(start + ty) * width + x];
    SYNC;
    for (int k = 0; k < TILE; k++) total += a_tile[ty][k] * b_tile[k][tx];
    SYNC;
  }
  out[y * width + x] = total;
}

float over_block(local float* scratch, float value, bool is_sum) {
  int me = get_local_id(0);
  scratch[me] = value;
  SYNC;
  for (int active = ROW_THREADS / 2; active > 0; active >>= 1) {
    if (me < active) {
      float mine = scratch[me], other = scratch[me + active];
      scratch[me] = is_sum ? mine + other : fmax(mine, other);
    }
    SYNC;
  }
  float result = scratch[0];
  SYNC;
  return result;
}

kernel void softmax(IN rows, OUT out, int width) {
  local float scratch[ROW_THREADS];
  int start = get_group_id(0) * width, me = get_local_id(0);
  float largest = -INFINITY, total = 0;
  for (int i = me; i < width; i += ROW_THREADS) largest = fmax(largest, rows[start + i]);
  largest = over_block(scratch, largest, false);
  for (int i = me; i < width; i += ROW_THREADS) total += out[start + i] = exp(rows[start + i] - largest);
  total = over_block(scratch, total, true);
  for (int i = me; i < width; i += ROW_THREADS) out[start + i] /= total;
}

__attribute__((intel_reqd_sub_group_size(32)))
kernel void rms_norm(IN rows, IN gains, OUT out, int width) {
  int start = (get_group_id(0) * get_num_sub_groups() + get_sub_group_id()) * width;
  int lane = get_sub_group_local_id();
  float squares = 0;
  for (int i = lane; i < width; i += 32) squares += rows[start + i] * rows[start + i];
  for (int bit = 0; bit < 5; bit++) squares += intel_sub_group_shuffle_xor(squares, 1 << bit);
  float inverse = 1 / sqrt(squares / width + 1e-6f);
  for (int i = lane; i < width; i += 32) out[start + i] = rows[start + i] * inverse * gains[i];
}

kernel void gravity(IN bodies, OUT out, int count) {
  int me = get_global_id(0);
  if (me < count) {
    float x = bodies[4 * me], y = bodies[4 * me + 1], z = bodies[4 * me + 2], ax = 0, ay = 0, az = 0;
    for (int other = 0; other < count; other++) {
      float rx = bodies[4 * other] - x, ry = bodies[4 * other + 1] - y, rz = bodies[4 * other + 2] - z;
      float square = rx * rx + ry * ry + rz * rz + 0.05f;
      float pull = bodies[4 * other + 3] / (square * sqrt(square));
      ax += pull * rx, ay += pull * ry, az += pull * rz;
    }
    out[3 * me] = ax, out[3 * me + 1] = ay, out[3 * me + 2] = az;
  }
}

kernel void mandelbrot(IN reals, IN imaginaries, global int* out, int height, int width) {
  int j = get_global_id(0), i = get_global_id(1);
  if (i < height && j < width) {
    float a = 0, b = 0;
    int steps = 0;
    for (; steps < ORBIT_STEPS; steps++) {
      if (a * a + b * b > 4) break;
      float next = a * a - b * b + reals[j];
      b = 2 * a * b + imaginaries[i], a = next;
    }
    out[i * width + j] = steps;
  }
}

float bilinear(IN volume, int corner, int size, float v, float w) {
  float near = mix(volume[corner], volume[corner + 1], w);
  return mix(near, mix(volume[corner + size], volume[corner + size + 1], w), v);
}

kernel void trilinear(IN volume, IN points, OUT out, int size, int count) {
  int n = get_global_id(0);
  if (n < count) {
    int i = points[3 * n], j = points[3 * n + 1], k = points[3 * n + 2], corner = (i * size + j) * size + k;
    float u = points[3 * n] - i, v = points[3 * n + 1] - j, w = points[3 * n + 2] - k;
    out[n] = mix(bilinear(volume, corner, size, v, w), bilinear(volume, corner + size * size, size, v, w), u);
  }
}

kernel void convolution(IN image, IN weights, OUT out, int channels, int height, int width, int size) {
  int x = get_global_id(0), y = get_global_id(1), feature = get_global_id(2);
  if (y < height && x < width) {
    float total = 0;
    for (int channel = 0; channel < channels; channel++)
      for (int dy = 0; dy < size; dy++)
        for (int dx = 0; dx < size; dx++) {
          int i = y + dy - size / 2, j = x + dx - size / 2;
          if (0 <= i && i < height && 0 <= j && j < width)
            total += weights[((feature * channels + channel) * size + dy) * size + dx]
                * image[(channel * height + i) * width + j];
        }
    out[(feature * height + y) * width + x] = total;
  }
}

kernel void transpose(IN matrix, OUT out, int height, int width) {
  local float tile[32][33];
  int lane = get_local_id(0), left = 32 * get_group_id(0), top = 32 * get_group_id(1);
  for (int row = get_local_id(1); row < 32; row += 8) tile[row][lane] = matrix[(top + row) * width + left + lane];
  SYNC;
  for (int row = get_local_id(1); row < 32; row += 8) out[(left + row) * height + top + lane] = tile[lane][row];
}

kernel void scan(IN rows, OUT out) {
  local float sums[SCANNED];
  int me = get_local_id(0);
  float total = rows[get_global_id(0)];
  for (int reach = 1; reach < SCANNED; reach *= 2) {
    sums[me] = total;
    SYNC;
    if (me >= reach) total += sums[me - reach];
    SYNC;
  }
  out[get_global_id(0)] = total;
}

kernel void sort(IN rows, OUT out) {
  local float keys[SORTED];
  int me = get_local_id(0);
  keys[me] = rows[get_global_id(0)];
  SYNC;
  for (int run = 2; run <= SORTED; run *= 2)
    for (int gap = run / 2; gap > 0; gap /= 2) {
      int partner = me ^ gap;
      if (partner > me && (keys[me] > keys[partner]) == ((me & run) == 0)) {
        float mine = keys[me];
        keys[me] = keys[partner], keys[partner] = mine;
      }
      SYNC;
    }
  out[get_global_id(0)] = keys[me];
}

float to_scene(float x, float y, float z) {
  float ball = sqrt(x * x + y * y + (z - 3) * (z - 3)) - 1;
  return fmin(ball, y + 1 + 0.1f * sin(2 * x) * cos(2 * z));
}

kernel void ray_march(IN across, IN up, OUT out, int height, int width) {
  int j = get_global_id(0), i = get_global_id(1);
  if (i < height && j < width) {
    float forward = 1 / sqrt(across[j] * across[j] + up[i] * up[i] + 1), depth = 0;
    for (int turn = 0; turn < RAY_STEPS; turn++) {
      float z = depth * forward, gap = to_scene(z * across[j], z * up[i], z);
      if (gap < 1e-3f || depth > 20) break;
      depth += gap;
    }
    out[i * width + j] = depth;
  }
}

kernel void attention(IN queries, IN keys, IN values, OUT out, int length) {
  int me = get_global_id(0), start = get_global_id(1) * length * HEAD;
  float query[HEAD], mixed[HEAD], largest = -INFINITY, total = 0;
  for (int d = 0; d < HEAD; d++) query[d] = queries[start + me * HEAD + d] / sqrt((float)HEAD), mixed[d] = 0;
  for (int other = 0; other <= me; other++) {
    float score = 0;
    for (int d = 0; d < HEAD; d++) score += query[d] * keys[start + other * HEAD + d];
    float raised = fmax(largest, score), kept = exp(largest - raised), weight = exp(score - raised);
    largest = raised, total = kept * total + weight;
    for (int d = 0; d < HEAD; d++) mixed[d] = kept * mixed[d] + weight * values[start + other * HEAD + d];
  }
  for (int d = 0; d < HEAD; d++) out[start + me * HEAD + d] = mixed[d] / total;
}
