// Windows that slide over a batch of images, which convolution and pooling share.
#pragma once
#include "common.cuh"

// Tap t of window i lies at i * step + t * spacing - before. What is outside [0, size) is padding.
struct SlideAxis {
  i64 size, stride, windows, step, before, taps, spacing;
};

// The words that `image_words` in sliding.py gives. Strides count elements.
template <int RANK> struct Images {
  i64 address, stride, channels, channel_stride, taps;
  SlideAxis axes[RANK];

  // Where a tap of a window lies in channel 0, if it is no padding. Windows are numbered through the whole batch.
  DEVICE bool locate(i64 window, i64 tap, i64& offset) const {
    bool is_inside = true;
    offset = 0;
#pragma unroll
    for (int k = RANK - 1; k >= 0; --k) {
      const SlideAxis& axis = axes[k];
      const i64 place = peel(window, axis.windows) * axis.step + peel(tap, axis.taps) * axis.spacing - axis.before;
      is_inside &= u64(place) < u64(axis.size);
      offset += place * axis.stride;
    }
    offset += window * stride;
    return is_inside;
  }

  // The window that has this tap on a pixel, if there is one. Pixels are numbered through the whole batch.
  DEVICE bool window_over(i64 pixel, i64 tap, i64& window) const {
    i64 inner = 1;
    window = 0;
#pragma unroll
    for (int k = RANK - 1; k >= 0; --k) {
      const SlideAxis& axis = axes[k];
      i64 index = peel(pixel, axis.size) + axis.before - peel(tap, axis.taps) * axis.spacing;
      if (index < 0 || peel(index, axis.step) != 0 || index >= axis.windows) return false;
      window += index * inner;
      inner *= axis.windows;
    }
    window += pixel * inner;
    return true;
  }
};

// Calls visit(element, its row, its column) for this thread's elements of a row-major matrix.
template <class Visit> DEVICE void for_each_element(i64 count, i64 columns, Visit visit) {
  for (i64 element = thread_index(); element < count; element += thread_count()) {
    i64 row = element;
    const i64 column = peel(row, columns);
    visit(element, row, column);
  }
}
