// Reads and writes through integer arrays.
#pragma once
#include "ufuncs.cuh"

// `count` places in a strided array, chosen by index arrays, with `inner` elements at each.
template <int INDICES, int RANK> struct Selection {
  i64 count, inner;
  i64 strided, dense;  // the addresses of the indexed array and of the row-major one
  i64 claims;          // the address of a hash table with 2 * count zeroed entries, if places may repeat
  struct { i64 address, stride; } indices[INDICES ? INDICES : 1];
  i64 axes[RANK ? 2 * RANK : 1];

  DEVICE i64 place(i64 position) const {
    i64 offset = 0;
#pragma unroll
    for (int k = 0; k < INDICES; ++k) offset += pointer<i64>(indices[k].address)[position] * indices[k].stride;
    return offset;
  }

  // Leaves in `element` the position in the index arrays.
  DEVICE i64 offset(i64& element) const {
    const i64 within = RANK ? strided_offset(peel(element, inner), axes, RANK) : 0;
    return place(element) + within;
  }

  // The entry that holds 1 + the last position that names this place. An empty one on the way is taken.
  DEVICE u64* claim(i64 position) const {
    const i64 wanted = place(position);
    const u64 capacity = 2 * count;
    for (u64 slot = __umul64hi(u64(wanted) * 0x9E3779B97F4A7C15ull, capacity);; slot = (slot + 1) % capacity) {
      u64* entry = pointer<u64>(claims) + slot;
      const u64 holder = *entry ? *entry : atomicCAS(entry, 0ull, u64(position + 1));
      if (holder == 0 || place(holder - 1) == wanted) return entry;
    }
  }
};

template <class T, class Selected> DEVICE void gather(const Selected& from) {
  for (i64 element = thread_index(); element < from.count * from.inner; element += thread_count()) {
    i64 position = element;
    pointer<T>(from.dense)[element] = pointer<T>(from.strided)[from.offset(position)];
  }
}

template <class Selected> DEVICE void claim_places(const Selected& to) {
  for (i64 position = thread_index(); position < to.count; position += thread_count()) {
    atomicMax(to.claim(position), u64(position + 1));
  }
}

template <class T, class Selected> DEVICE void scatter_last(const Selected& to) {
  for (i64 element = thread_index(); element < to.count * to.inner; element += thread_count()) {
    i64 position = element;
    const i64 offset = to.offset(position);
    if (!to.claims || *to.claim(position) == u64(position + 1)) {
      pointer<T>(to.strided)[offset] = pointer<T>(to.dense)[element];
    }
  }
}

template <class Op, class T> DEVICE T combined(T a, T b) {
  if constexpr (is_same<T, Half> || is_same<T, BFloat>) {
    return convert<T>(Op::apply(convert<float>(a), convert<float>(b)));
  } else return Op::apply(a, b);
}

// A narrow element is swapped as part of the aligned word around it.
template <class Op, class Word, class T> DEVICE void swap_in(T* target, T value) {
  const int byte = u64(target) % sizeof(Word);
  Word* word = pointer<Word>(i64(target) - byte);
  const Word mask = Word(~0ull >> (64 - 8 * sizeof(T))) << 8 * byte;
  for (Word seen = *word, expected = ~seen; seen != expected;) {
    expected = seen;
    const T result = combined<Op>(bits_as<T>(expected >> 8 * byte), value);
    Word bits = 0;
    memcpy(&bits, &result, sizeof(T));
    seen = atomicCAS(word, expected, (expected & ~mask) | bits << 8 * byte);
  }
}

template <class Op, class T> DEVICE void combine_atomically(T* target, T value) {
  if constexpr (is_same<Op, Add> && is_same<T, float>) {
    // This atomic flushes subnormals. Beside a value of this size they are lost to rounding anyway, and none can arise.
    if (::fabs(value) >= 0x1p-100f) atomicAdd(target, value);
    else swap_in<Op, u32>(target, value);
  } else if constexpr (is_same<Op, Add> && sizeof(T) >= 4) {
    atomicAdd(reinterpret_cast<decltype(np::wrapping(value))*>(target), np::wrapping(value));
  } else if constexpr (sizeof(T) == 8) swap_in<Op, u64>(target, value);
  else swap_in<Op, u32>(target, value);
}

template <class Op, class T, class Selected> DEVICE void scatter_combining(const Selected& to) {
  for (i64 element = thread_index(); element < to.count * to.inner; element += thread_count()) {
    i64 position = element;
    combine_atomically<Op>(pointer<T>(to.strided) + to.offset(position), pointer<T>(to.dense)[element]);
  }
}
