// Pooling and its gradients on dense channels-last images. A thread makes one element of the output.
#pragma once
#include "sliding.cuh"

template <int RANK> struct Pooling {
  i64 count, output;
  i64 cotangent, places;  // for gradients: each has an element for each window and channel
  Images<RANK> images;
};

// As in PyTorch, the first of equal maxima wins, and the last NaN.
template <class T> struct Winner {
  T value = lowest<T>();
  i64 offset = -1;  // none if the window has only padding

  template <int RANK> DEVICE Winner(const Images<RANK>& x, i64 window, i64 channel) {
    for (i64 tap = 0, at; tap < x.taps; ++tap) {
      if (!x.locate(window, tap, at)) continue;
      const T next = pointer<T>(x.address)[at + channel];
      if (offset < 0 || next > value || next != next) value = next, offset = at;
    }
  }
};

template <class T, int RANK> DEVICE void max_pool(const Pooling<RANK>& it) {
  for_each_element(it.count, it.images.channels, [&](i64 element, i64 window, i64 channel) {
    pointer<T>(it.output)[element] = Winner<T>(it.images, window, channel).value;
  });
}

template <class T, int RANK> DEVICE void max_pool_indices(const Pooling<RANK>& it) {
  const Images<RANK>& x = it.images;
  for_each_element(it.count, x.channels, [&](i64 element, i64 window, i64 channel) {
    const i64 offset = Winner<T>(x, window, channel).offset;
    pointer<i64>(it.output)[element] = offset < 0 ? 0 : offset % x.stride / x.channels;
  });
}

template <class T, int RANK> DEVICE void sum_pool(const Pooling<RANK>& it) {
  const Images<RANK>& x = it.images;
  for_each_element(it.count, x.channels, [&](i64 element, i64 window, i64 channel) {
    T sum = 0;
    for (i64 tap = 0, offset; tap < x.taps; ++tap) {
      if (x.locate(window, tap, offset)) sum += pointer<T>(x.address)[offset + channel];
    }
    pointer<T>(it.output)[element] = sum;
  });
}

// Given the `places` of the maxima it is the gradient of `max_pool`, and without them that of `sum_pool`.
template <class T, int RANK> DEVICE void pool_gradient(const Pooling<RANK>& it) {
  const Images<RANK>& x = it.images;
  for_each_element(it.count, x.channels, [&](i64 element, i64 pixel, i64 channel) {
    const i64 place = element % x.stride / x.channels;
    T sum = 0;
    for (i64 tap = 0, window; tap < x.taps; ++tap) {
      if (!x.window_over(pixel, tap, window)) continue;
      const i64 pooled = window * x.channels + channel;
      if (!it.places || pointer<i64>(it.places)[pooled] == place) sum += pointer<T>(it.cotangent)[pooled];
    }
    pointer<T>(it.output)[element] = sum;
  });
}
