// A stable merge sort in which every element finds its own place, and binary search.
#pragma once
#include "ufuncs.cuh"

// NumPy's order: NaN comes last.
template <class T> DEVICE bool sorts_before(T a, T b) {
  if constexpr (is_same<T, Half> || is_same<T, BFloat>) return sorts_before(convert<float>(a), convert<float>(b));
  else return a < b || (b != b && a == a);
}

// How many of `count` sorted keys come before `key`. With `after_equals`, equal ones do.
template <class T> DEVICE i64 rank_among(const T* sorted, i64 count, T key, bool after_equals) {
  i64 low = 0;
  for (i64 high = count; low < high;) {
    const i64 middle = (low + high) / 2;
    const T other = sorted[middle];
    if (after_equals ? !sorts_before(key, other) : sorts_before(other, key)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Puts each run of `width` elements in order: by merging its halves, or without a `source` by counting.
// Keys move with their indices, so that a search reads neighbouring memory. The last pass has no `target_keys`.
struct SortPass { i64 rows, length, width, source_keys, source, target_keys, target; };

template <class T> DEVICE void sort_runs(const SortPass& pass) {
  for (i64 element = thread_index(); element < pass.rows * pass.length; element += thread_count()) {
    i64 row = element;
    const i64 at = peel(row, pass.length), row_start = element - at;
    const i64 start = at & -pass.width, end = np::minimum(start + pass.width, pass.length);
    const T* keys = pointer<T>(pass.source_keys) + row_start;
    const T key = keys[at];
    i64 origin = at, place = start;
    if (pass.source) {
      const i64 middle = np::minimum(start + pass.width / 2, end);
      origin = pointer<i64>(pass.source)[element];
      if (at < middle) place = at + rank_among(keys + middle, end - middle, key, false);
      else place += at - middle + rank_among(keys + start, middle - start, key, true);
    } else {
      for (i64 other = start; other < end; ++other) {
        place += other < at ? !sorts_before(key, keys[other]) : sorts_before(keys[other], key);
      }
    }
    pointer<i64>(pass.target)[row_start + place] = origin;
    if (pass.target_keys) pointer<T>(pass.target_keys)[row_start + place] = key;
  }
}

struct Search { i64 count, length, sorted, keys, output, right; };

template <class T> DEVICE void search_sorted(const Search& search) {
  const T* sorted = pointer<T>(search.sorted);
  for (i64 at = thread_index(); at < search.count; at += thread_count()) {
    pointer<i64>(search.output)[at] = rank_among(sorted, search.length, pointer<T>(search.keys)[at], search.right);
  }
}
