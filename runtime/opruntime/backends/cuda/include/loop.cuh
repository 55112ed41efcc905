// The fixed parts of fused loops. loop_source.py writes the rest, and loops.py chooses the geometry.
#pragma once
#include "ufuncs.cuh"

// The words with which each loop's arguments begin. The same names are in loop_source.py.
enum Header { BLOCKS, BODY, WORD_COUNT, ROWS, UNITS, LANES, PITCH, SPLITS, SLICES, STAGE };

// One launch may hold several loops. Finds this block's loop, and makes `block` count from that loop's first.
DEVICE const i64* find_loop(const i64* words, i64& block) {
  for (; block >= words[BLOCKS]; words += words[WORD_COUNT]) block -= words[BLOCKS];
  return words;
}

// Neighbouring elements, which move in one access of up to 16 bytes if they are all there and aligned.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };

template <int N, class T> DEVICE Pack<T, N> load_pack(const T* from, int count) {
  if (count == N && u64(from) % sizeof(Pack<T, N>) == 0) return *reinterpret_cast<const Pack<T, N>*>(from);
  Pack<T, N> pack = {};
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k < count) pack.at[k] = from[k];
  }
  return pack;
}

template <int N, class T> DEVICE void store_pack(T* to, int count, const Pack<T, N>& pack) {
  if (count == N && u64(to) % sizeof(Pack<T, N>) == 0) {
    if constexpr (sizeof pack == 16) store_16_bytes(to, &pack);
    else *reinterpret_cast<Pack<T, N>*>(to) = pack;
    return;
  }
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k < count) to[k] = pack.at[k];
  }
}

// A word for each thread. All the reductions of a kernel share them, however many types they have.
DEVICE void* shared_words() {
  __shared__ u64 words[BLOCK];
  return words;
}

// The threads of a block that share a row. Its `lanes` are `pitch` threads apart: 1 when a row's elements are
// neighbours in memory, and more when the rows are, so that a warp reads neighbours either way.
//
// A few long rows would leave most of the GPU idle, so each is split over several blocks. The kernel is then launched
// once for each stage: it redoes the earlier passes from their partial results, and saves those of its own pass.
template <bool MAY_SPLIT> struct Team {
  int lanes, pitch, lane, splits, slice, stage;
  i64 row, first_unit, unit_step, unit_count;
  bool live;  // Threads past the last row only keep the others company at shuffles and barriers.

  DEVICE Team(const i64* words, i64 block)
      : lanes(words[LANES]), pitch(words[PITCH]), splits(MAY_SPLIT ? words[SPLITS] : 1), stage(words[STAGE]) {
    // `lanes` and `pitch` are powers of two. In a small loop, divisions would take as long as the work.
    const int thread = threadIdx.x, lane_bits = __ffs(lanes) - 1;
    lane = thread >> (__ffs(pitch) - 1) & (lanes - 1);
    slice = splits == 1 ? 0 : peel_narrow(block, words[SLICES]);
    row = block * (BLOCK >> lane_bits) + (pitch == 1 ? thread >> lane_bits : thread & (pitch - 1));
    live = row < words[ROWS];
    if (!live) row = 0;
    first_unit = slice * lanes + lane;
    unit_step = splits * lanes;
    unit_count = live ? (words[UNITS] - first_unit + unit_step - 1) >> lane_bits : 0;
    if (splits > 1) peel(unit_count, splits);
  }

  DEVICE bool runs(int pass) const { return splits == 1 || stage == pass; }
  DEVICE bool stops_after(int pass) const { return splits > 1 && stage == pass; }
  DEVICE bool leads() const { return live && lane == 0; }

  template <class T> DEVICE void save(i64 partials, T value) const {
    if (leads()) pointer<T>(partials)[row * splits + slice] = value;
  }

  template <class Op, class T> DEVICE T restore(i64 partials, T value) const {
#pragma unroll 1
    for (int part = lane; part < splits; part += lanes) {
      value = Op::apply(value, pointer<T>(partials)[row * splits + part]);
    }
    return value;
  }

  // Every lane gets the result.
  template <class Op, class T> DEVICE T reduce(T value) const {
    const int span = lanes * pitch;
    int distance = pitch;
#pragma unroll 1
    for (; distance < span && distance < WARP; distance *= 2) {
      value = Op::apply(value, T(__shfl_xor_sync(WHOLE_WARP, value, distance)));
    }
    if (distance >= span) return value;
    T* of_thread = static_cast<T*>(shared_words());
    __syncthreads();  // an earlier reduction may still be reading
    of_thread[threadIdx.x] = value;
    __syncthreads();
    const T* of_warp = of_thread + (threadIdx.x & ~(span - distance));
    value = of_warp[0];
#pragma unroll 1
    for (int other = distance; other < span; other += distance) value = Op::apply(value, of_warp[other]);
    return value;
  }
};
