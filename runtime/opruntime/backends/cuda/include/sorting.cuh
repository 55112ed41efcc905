// A stable merge sort in which every element finds its own place, and binary search.
#pragma once
#include "ufuncs.cuh"

// NumPy's order: NaN comes last.
template <class T> DEVICE bool sorts_before(T a, T b) {
  if constexpr (is_same<T, Half> || is_same<T, BFloat>) return sorts_before(convert<float>(a), convert<float>(b));
  else return a < b || (b != b && a == a);
}

// How many of `count` sorted keys come before `key`. With `after_equals`, equal ones do.
template <class T, class KeyAt> DEVICE i64 rank_among(i64 count, KeyAt key_at, T key, bool after_equals) {
  i64 low = 0;
  for (i64 high = count; low < high;) {
    const i64 middle = (low + high) / 2;
    const T other = key_at(middle);
    if (after_equals ? !sorts_before(key, other) : sorts_before(other, key)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Puts each run of `width` elements in order: by merging the halves in `source`, or without one by counting.
struct SortPass { i64 rows, length, keys, target, source, width; };

template <class T> DEVICE void sort_runs(const SortPass& pass) {
  for (i64 element = thread_index(); element < pass.rows * pass.length; element += thread_count()) {
    i64 row = element;
    const i64 at = peel(row, pass.length), row_start = element - at;
    const i64 start = at & -pass.width, end = np::minimum(start + pass.width, pass.length);
    const T* keys = pointer<T>(pass.keys) + row_start;
    i64 origin = at, place = start;
    if (pass.source) {
      const i64* order = pointer<i64>(pass.source) + row_start;
      const i64 middle = np::minimum(start + pass.width / 2, end);
      const bool in_second = at >= middle;
      const i64* others = order + (in_second ? start : middle);
      const auto key_at = [=](i64 other) { return keys[others[other]]; };
      origin = order[at];
      place += at - (in_second ? middle : start);
      place += rank_among(in_second ? middle - start : end - middle, key_at, keys[origin], in_second);
    } else {
      for (i64 other = start; other < end; ++other) {
        place += other < at ? !sorts_before(keys[at], keys[other]) : sorts_before(keys[other], keys[at]);
      }
    }
    pointer<i64>(pass.target)[row_start + place] = origin;
  }
}

struct Search { i64 count, length, sorted, keys, output, right; };

template <class T> DEVICE void search_sorted(const Search& search) {
  const T* sorted = pointer<T>(search.sorted);
  const auto key_at = [=](i64 at) { return sorted[at]; };
  for (i64 at = thread_index(); at < search.count; at += thread_count()) {
    pointer<i64>(search.output)[at] = rank_among(search.length, key_at, pointer<T>(search.keys)[at], search.right);
  }
}
