// softmax(steps(q @ k.T)) @ v and its gradient, a tile of scores at a time. See "Attention" in docs/layers.md.
//
// A block owns a tile's worth of rows, which are queries or keys, and meets the others as columns. Each thread holds
// a square of the tile. No two blocks write one element, so there are no atomic additions.
#pragma once
#include "common.cuh"

// A matrix for each head. Strides count elements.
struct Stack {
  i64 address, strides[3], row_stride, column_stride;
};

struct ScoreStep {
  enum Kind : i64 { MULTIPLY, DIVIDE, ADD, KEEP, HIDE, CAUSAL } kind;
  i64 is_differentiated, number;
  Stack mask;
};

// Three words of backends/cuda/attention.py, then those of backends/attention.py. The steps follow.
struct AttentionWords {
  i64 threads, magnitudes, means;
  i64 batch[3], queries, keys, depth, features, blind_gives_zeros;
  Stack q, k, v, out, statistics, cotangent, dq, dk, dv;
  i64 step_count;
};

template <class T, int DEPTH, int FEATURES> class Attention {
 public:
  DEVICE explicit Attention(const AttentionWords& words)
      : w(words),
        query_tiles((w.queries + TILE - 1) / TILE),
        key_tiles((w.keys + TILE - 1) / TILE),
        own_row(threadIdx.x / ACROSS * SIDE),
        own_column(threadIdx.x % ACROSS * SIDE) {}

  // Finds the largest magnitudes in each tile of q, the cotangent, k and v. The weighted mean of a query's weights'
  // cotangents is the dot product of its output and that one's cotangent.
  DEVICE void survey() {
    for (i64 task = blockIdx.x; task < w.threads / BLOCK; task += gridDim.x) {
      const i64 tile = begin(task, query_tiles + key_tiles),
                first = (tile < query_tiles ? tile : tile - query_tiles) * TILE;
      T left, right = 0;
      if (tile < query_tiles) {
        left = magnitude<DEPTH>(w.q, first, w.queries);
        if (w.means) right = magnitude<FEATURES>(w.cotangent, first, w.queries), find_means(first);
      } else {
        left = magnitude<DEPTH>(w.k, first, w.keys), right = magnitude<FEATURES>(w.v, first, w.keys);
      }
      if (threadIdx.x == 0) magnitudes(tile)[0] = left, magnitudes(tile)[1] = right;
    }
  }

  // The online softmax. Its sums are divided by the total so far at each step, so they cannot overflow.
  DEVICE void attend() {
    for (i64 task = blockIdx.x; task < w.threads / BLOCK; task += gridDim.x) {
      const i64 query_tile = query_tiles - 1 - begin(task, query_tiles);  // the longest under a causal mask go first
      first_row = query_tile * TILE;
      T peaks[SIDE], totals[SIDE] = {};
      for (T& peak : peaks) peak = lowest<T>();
      Sums<FEATURES> sums = {};
      // The diagonal is seldom masked, and the maxima that it leaves may show that other tiles add nothing.
      for (i64 step = 0; step < key_tiles; ++step) {
        const i64 key_tile = (query_tile + step) % key_tiles;
        first_column = key_tile * TILE;
        const auto p = places<false>();
        if (is_idle(query_tile, key_tile, p, peaks)) continue;
        Square weights;
        compare<DEPTH, false>(w.q, w.k, weights);
        apply_steps<false>(p, weights);
        for_each([&](int row, int column) {
          weights[row][column] = p.exists(row, column) ? weights[row][column] : lowest<T>();
        });
#pragma unroll
        for (int row = 0; row < SIDE; ++row) take_in(weights[row], peaks[row], totals[row], sums[row]);
        add_weighted<FEATURES>(weights, w.v, w.keys, sums);
      }
#pragma unroll
      for (int row = 0; row < SIDE; ++row) {
        const T blind_share = w.blind_gives_zeros || w.keys == 0 ? T(0) : T(bits_as<float>(0x7fc00000));
        if (totals[row] == 0)
          for (T& sum : sums[row]) sum *= blind_share;
        const i64 query = first_row + own_row + row;
        if (own_column != 0 || query >= w.queries) continue;
        at(w.statistics, query, 0) = peaks[row] == lowest<T>() ? T(0) : peaks[row];
        at(w.statistics, query, 1) = totals[row] == 0 ? blind_share : 1 / totals[row];
      }
      deliver<FEATURES>(sums, w.out, w.queries);
    }
  }

  DEVICE void query_gradients() {
    for (i64 task = blockIdx.x; task < w.threads / BLOCK; task += gridDim.x) {
      const i64 query_tile = query_tiles - 1 - begin(task, query_tiles);
      first_row = query_tile * TILE;
      Sums<DEPTH> dq = {};
      for (i64 key_tile = 0; key_tile < key_tiles; ++key_tile) {
        first_column = key_tile * TILE;
        Square weights, slopes;
        if (differentiate<false>(query_tile, key_tile, weights, slopes)) add_weighted<DEPTH>(slopes, w.k, w.keys, dq);
      }
      deliver<DEPTH>(dq, w.dq, w.queries);
    }
  }

  DEVICE void key_gradients() {
    for (i64 task = blockIdx.x; task < w.threads / BLOCK; task += gridDim.x) {
      const i64 key_tile = begin(task, key_tiles);
      first_row = key_tile * TILE;
      Sums<DEPTH> dk = {};
      Sums<FEATURES> dv = {};
      for (i64 query_tile = 0; query_tile < query_tiles; ++query_tile) {
        first_column = query_tile * TILE;
        Square weights, slopes;
        if (!differentiate<true>(query_tile, key_tile, weights, slopes)) continue;
        add_weighted<FEATURES>(weights, w.cotangent, w.queries, dv);
        add_weighted<DEPTH>(slopes, w.q, w.queries, dk);
      }
      deliver<DEPTH>(dk, w.dk, w.keys);
      deliver<FEATURES>(dv, w.dv, w.keys);
    }
  }

 private:
  static constexpr int TILE = 64, SIDE = 4, ACROSS = TILE / SIDE;
  static constexpr int LEVELS = 64 / sizeof(T);  // of a sum, that are staged at once
  static constexpr int PITCH = TILE + 4;         // spreads a column over the banks, and keeps rows aligned
  static constexpr T EXP_IS_ZERO = sizeof(T) == 4 ? -110 : -750;
  static_assert(ACROSS * ACROSS == BLOCK, "a thread for each square");

  using Square = T[SIDE][SIDE];
  template <int COLUMNS> using Sums = T[SIDE][(COLUMNS + TILE - 1) / TILE * SIDE];

  struct alignas(16) Shared {
    T left[LEVELS][PITCH], right[LEVELS][PITCH], weights[TILE][PITCH], warps[BLOCK / WARP];
  };
  static DEVICE Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // Turns to the task's head, and returns its tile.
  DEVICE i64 begin(i64 task, i64 tiles) {
    const i64 tile = peel(task, tiles);
    head = task;
    place[2] = peel(task, w.batch[2]), place[1] = peel(task, w.batch[1]), place[0] = task;
    return tile;
  }

  template <class Element = T> DEVICE Element& at(const Stack& stack, i64 row, i64 column) const {
    const i64 start = place[0] * stack.strides[0] + place[1] * stack.strides[1] + place[2] * stack.strides[2];
    return pointer<Element>(stack.address)[start + row * stack.row_stride + column * stack.column_stride];
  }

  DEVICE T* magnitudes(i64 tile) const {
    return pointer<T>(w.magnitudes) + 2 * (head * (query_tiles + key_tiles) + tile);
  }
  DEVICE T& mean(i64 query) const { return pointer<T>(w.means)[head * w.queries + query]; }
  DEVICE const ScoreStep& step(int index) const { return reinterpret_cast<const ScoreStep*>(&w + 1)[index]; }
  static DEVICE bool is_finite(T x) { return fabs(x) < highest<T>(); }

  // Over the threads that hold one row.
  template <class Combine> static DEVICE T along_row(T x, Combine combine) {
    for (int by = 1; by < ACROSS; by *= 2) x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, by));
    return x;
  }

  static DEVICE T block_maximum(T x) {
    for (int by = 1; by < WARP; by *= 2) x = fmax(x, __shfl_xor_sync(WHOLE_WARP, x, by));
    if (threadIdx.x % WARP == 0) shared().warps[threadIdx.x / WARP] = x;
    __syncthreads();
    for (const T other : shared().warps) x = fmax(x, other);
    __syncthreads();
    return x;
  }

  // A NaN counts as infinite.
  template <int COLUMNS> DEVICE T magnitude(const Stack& stack, i64 first, i64 rows) const {
    T most = 0;
#pragma unroll 1
    for (int index = threadIdx.x; index < TILE * COLUMNS && first + index / COLUMNS < rows; index += BLOCK) {
      const T x = at(stack, first + index / COLUMNS, index % COLUMNS);
      most = x != x ? highest<T>() : fmax(most, fabs(x));
    }
    return block_maximum(most);
  }

  DEVICE void find_means(i64 first) const {
#pragma unroll 1
    for (i64 query = first + own_row; query < first + own_row + SIDE; ++query) {
      T sum = 0;
#pragma unroll 1
      for (int column = threadIdx.x % ACROSS; column < FEATURES && query < w.queries; column += ACROSS) {
        sum = fma(at(w.out, query, column), at(w.cotangent, query, column), sum);
      }
      sum = along_row(sum, [](T a, T b) { return a + b; });
      if (own_column == 0 && query < w.queries) mean(query) = sum;
    }
  }

  // Calls visit(row, column) for this thread's square.
  template <class Visit> static DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int index = 0; index < SIDE * SIDE; ++index) visit(index / SIDE, index % SIDE);
  }

  // The queries and keys of this thread's square. Those past the end repeat the last, and have no weight.
  template <bool BY_KEYS> struct Places {
    i64 down[SIDE], across[SIDE];
    int height, width;

    DEVICE i64 query(int row, int column) const { return BY_KEYS ? across[column] : down[row]; }
    DEVICE i64 key(int row, int column) const { return BY_KEYS ? down[row] : across[column]; }
    DEVICE bool exists(int row, int column) const { return row < height && column < width; }
  };

  template <bool BY_KEYS> DEVICE Places<BY_KEYS> places() const {
    const i64 rows = BY_KEYS ? w.keys : w.queries, columns = BY_KEYS ? w.queries : w.keys;
    Places<BY_KEYS> found;
    found.height = min(rows - first_row, i64(TILE)) - own_row,
    found.width = min(columns - first_column, i64(TILE)) - own_column;
#pragma unroll
    for (int index = 0; index < SIDE; ++index) {
      found.down[index] = min(first_row + own_row + index, rows - 1);
      found.across[index] = min(first_column + own_column + index, columns - 1);
    }
    return found;
  }

  // Turns products into scores, or with BACK the scores' cotangents into the products'.
  template <bool BACK, bool BY_KEYS> DEVICE void apply_steps(const Places<BY_KEYS>& p, Square& x) const {
#pragma unroll 1
    for (int index = 0; index < w.step_count; ++index) {
      const ScoreStep& next = step(BACK ? w.step_count - 1 - index : index);
      if (BACK && !next.is_differentiated) continue;
      if (next.kind <= ScoreStep::DIVIDE) {
        const T number = *pointer<T>(next.number), factor = next.kind == ScoreStep::DIVIDE ? 1 / number : number;
        for_each([&](int row, int column) { x[row][column] *= factor; });
      } else if (!BACK && next.kind == ScoreStep::ADD) {
        for_each(
            [&](int row, int column) { x[row][column] += at(next.mask, p.query(row, column), p.key(row, column)); });
      } else if (const T fill = BACK ? T(0) : *pointer<T>(next.number); next.kind == ScoreStep::CAUSAL) {
        for_each([&](int row, int column) {
          x[row][column] = p.key(row, column) > p.query(row, column) ? fill : x[row][column];
        });
      } else {
        for_each([&](int row, int column) {
          const bool flag = at<u8>(next.mask, p.query(row, column), p.key(row, column));
          x[row][column] = flag == (next.kind == ScoreStep::HIDE) ? fill : x[row][column];
        });
      }
    }
  }

  // Whether the tile's weights are all exactly zero, and meet only finite numbers. Each step is monotonic, so the
  // highest that a score can be comes from one of the two extreme products. A level of NaN forbids skipping.
  template <bool BY_KEYS>
  DEVICE bool is_idle(i64 query_tile, i64 key_tile, const Places<BY_KEYS>& p, const T (&levels)[SIDE]) const {
    if (w.step_count == 0) return false;
    const T *of_queries = magnitudes(query_tile), *of_keys = magnitudes(query_tiles + key_tile);
    const T reach = of_queries[0] * of_keys[0] * (DEPTH * T(1.125));
    bool is_busy = !is_finite(reach + of_keys[1] + 4 * FEATURES * of_queries[1] * of_keys[1]);
#pragma unroll 1
    for (int sign = -1; sign <= 1 && !is_busy; sign += 2) {
      Square bounds;
      for_each([&](int row, int column) { bounds[row][column] = sign * reach; });
      apply_steps<false>(p, bounds);
      for_each([&](int row, int column) {
        const T level = levels[BY_KEYS ? column : row], bound = bounds[row][column];
        is_busy |= p.exists(row, column) & !(bound == lowest<T>() ? level == level : bound - level < EXP_IS_ZERO);
      });
    }
    return block_maximum(is_busy) == 0;
  }

  template <int WIDTH> static DEVICE void accumulate(const T* left, const T* right, T (&sums)[SIDE][WIDTH], int first) {
#pragma unroll
    for (int row = 0; row < SIDE; ++row) {
#pragma unroll
      for (int column = 0; column < SIDE; ++column) {
        sums[row][first + column] = fma(left[row], right[column], sums[row][first + column]);
      }
    }
  }

  // The dot products of the tile's queries in one stack and its keys in another.
  template <int LENGTH, bool BY_KEYS>
  DEVICE void compare(const Stack& of_queries, const Stack& of_keys, Square& sums) const {
    const Stack &rows = BY_KEYS ? of_keys : of_queries, &columns = BY_KEYS ? of_queries : of_keys;
    const i64 height = (BY_KEYS ? w.keys : w.queries) - first_row,
              width = (BY_KEYS ? w.queries : w.keys) - first_column;
    for_each([&](int row, int column) { sums[row][column] = 0; });
#pragma unroll 1
    for (int first = 0; first < LENGTH; first += LEVELS) {
      const int level = threadIdx.x % LEVELS;
      const bool exists = first + level < LENGTH;
#pragma unroll
      for (int pass = 0; pass < TILE * LEVELS / BLOCK; ++pass) {
        const int line = threadIdx.x / LEVELS + pass * (BLOCK / LEVELS);
        shared().left[level][line] = exists && line < height ? at(rows, first_row + line, first + level) : T(0);
        shared().right[level][line] = exists && line < width ? at(columns, first_column + line, first + level) : T(0);
      }
      __syncthreads();
#pragma unroll 4
      for (int k = 0; k < LEVELS; ++k) accumulate(shared().left[k] + own_row, shared().right[k] + own_column, sums, 0);
      __syncthreads();
    }
  }

  // Adds to each row's sums the rows of `table` that are the tile's columns, each times its weight.
  template <int COLUMNS>
  DEVICE void add_weighted(const Square& weights, const Stack& table, i64 rows, Sums<COLUMNS>& sums) const {
    for_each([&](int row, int column) { shared().weights[own_column + column][own_row + row] = weights[row][column]; });
#pragma unroll
    for (int part = 0; part * TILE < COLUMNS; ++part) {
#pragma unroll 1
      for (int first = 0; first < TILE && first_column + first < rows; first += LEVELS) {
        const int column = part * TILE + threadIdx.x % TILE;
#pragma unroll
        for (int pass = 0; pass < TILE * LEVELS / BLOCK; ++pass) {
          const int level = threadIdx.x / TILE + pass * (BLOCK / TILE);
          const i64 row = first_column + first + level;
          shared().right[level][threadIdx.x % TILE] = row < rows && column < COLUMNS ? at(table, row, column) : T(0);
        }
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < LEVELS; ++k) {
          accumulate(shared().weights[first + k] + own_row, shared().right[k] + own_column, sums, part * SIDE);
        }
        __syncthreads();
      }
    }
  }

  // Turns one row's scores into weights, and fades its sums to suit the new maximum and total.
  template <int WIDTH> static DEVICE void take_in(T (&scores)[SIDE], T& peak, T& total, T (&sums)[WIDTH]) {
    const T before = peak;
    for (const T x : scores) peak = fmax(peak, x);
    peak = along_row(peak, [](T a, T b) { return fmax(a, b); });
    const T shift = peak == lowest<T>() ? T(0) : peak, faded = total * exp(before - shift);
    T added = 0;
    for (T& x : scores) added += x = exp(x - shift);
    total = faded + along_row(added, [](T a, T b) { return a + b; });
    const T share = total == 0 ? T(0) : 1 / total;
    for (T& x : scores) x *= share;
#pragma unroll
    for (T& sum : sums) sum *= faded * share;
  }

  // Finds the tile's weights and the cotangents of its products, or returns false if they are all zero.
  template <bool BY_KEYS>
  DEVICE bool differentiate(i64 query_tile, i64 key_tile, Square& weights, Square& slopes) const {
    const auto p = places<BY_KEYS>();
    T peaks[SIDE], shares[SIDE], means[SIDE], levels[SIDE];
#pragma unroll
    for (int index = 0; index < SIDE; ++index) {
      const i64 query = p.query(index, index);
      peaks[index] = at(w.statistics, query, 0), shares[index] = at(w.statistics, query, 1), means[index] = mean(query);
      levels[index] = peaks[index] + 0 * (shares[index] + means[index]);
    }
    if (is_idle(query_tile, key_tile, p, levels)) return false;
    compare<DEPTH, BY_KEYS>(w.q, w.k, weights);
    apply_steps<false>(p, weights);
    compare<FEATURES, BY_KEYS>(w.cotangent, w.v, slopes);
    for_each([&](int row, int column) {
      const int query = BY_KEYS ? column : row;
      weights[row][column] = exp(weights[row][column] - peaks[query]) * shares[query];
      slopes[row][column] = (slopes[row][column] - means[query]) * weights[row][column];
    });
    apply_steps<true>(p, slopes);
    for_each([&](int row, int column) {
      if (!p.exists(row, column)) weights[row][column] = slopes[row][column] = 0;
    });
    return true;
  }

  template <int COLUMNS> DEVICE void deliver(const Sums<COLUMNS>& sums, const Stack& to, i64 rows) const {
#pragma unroll
    for (int part = 0; part * TILE < COLUMNS; ++part) {
      for_each([&](int row, int column) {
        const i64 down = first_row + own_row + row, across = part * TILE + own_column + column;
        if (down < rows && across < COLUMNS) at(to, down, across) = sums[row][part * SIDE + column];
      });
    }
  }

  const AttentionWords& w;
  const i64 query_tiles, key_tiles;
  const int own_row, own_column;  // where this thread's square lies in a tile
  i64 head = 0, place[3] = {}, first_row = 0, first_column = 0;
};
