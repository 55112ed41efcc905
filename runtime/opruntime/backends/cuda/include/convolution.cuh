// The steps of a convolution around cuBLAS's matrix product, and a direct one for groups of few channels.
#pragma once
#include "sliding.cuh"

// Where `count` sums go. The output and the residual are dense and channels-last; either addend may be null.
struct Epilogue {
  i64 count, channels, output, bias, residual, relu;

  template <class T> DEVICE void store(i64 element, i64 channel, T sum) const {
    if (bias) sum += pointer<T>(bias)[channel];
    if (residual) sum += pointer<T>(residual)[element];
    pointer<T>(output)[element] = relu && sum < 0 ? T(0) : sum;
  }
};

template <class T> DEVICE void finish(const Epilogue& to) {
  for_each_element(to.count, to.channels, [&](i64 element, i64, i64 channel) {
    to.store(element, channel, pointer<T>(to.output)[element]);
  });
}

// The unfolded matrix has a row for each window, and a column for each channel and tap, as the weights have.
template <int RANK> struct Unfolding {
  i64 count, matrix;
  Images<RANK> images;
};

template <class T, int RANK> DEVICE void unfold(const Unfolding<RANK>& it) {
  const Images<RANK>& x = it.images;
  for_each_element(it.count, x.channels * x.taps, [&](i64 element, i64 window, i64 channel) {
    i64 offset;
    const bool is_inside = x.locate(window, peel(channel, x.taps), offset);
    pointer<T>(it.matrix)[element] = is_inside ? pointer<T>(x.address)[offset + channel * x.channel_stride] : T{};
  });
}

template <int RANK> struct Folding {
  Epilogue to;
  i64 matrix;
  Images<RANK> images;
};

// The transpose of `unfold`. Each element gathers its own terms, so the order of the sum is fixed.
template <class T, int RANK> DEVICE void fold(const Folding<RANK>& it) {
  const Images<RANK>& x = it.images;
  for_each_element(it.to.count, x.channels, [&](i64 element, i64 pixel, i64 channel) {
    T sum = 0;
    for (i64 tap = 0, window; tap < x.taps; ++tap) {
      if (!x.window_over(pixel, tap, window)) continue;
      sum += pointer<T>(it.matrix)[(window * x.channels + channel) * x.taps + tap];
    }
    it.to.store(element, channel, sum);
  });
}

// `inputs` and `outputs` are the channels of one group of the plain convolution.
template <int RANK> struct Direct {
  Epilogue to;
  i64 weights, inputs, outputs;
  i64 transposed_source;  // dense and channels-last
  Images<RANK> images;
};

template <class T, class Stored, int RANK> DEVICE void convolve_directly(const Direct<RANK>& it) {
  const Images<RANK>& x = it.images;
  for_each_element(it.to.count, it.to.channels, [&](i64 element, i64 window, i64 output) {
    const Stored* weights = pointer<Stored>(it.weights) + output * it.inputs * x.taps;
    const Stored* group = pointer<Stored>(x.address) + output / it.outputs * it.inputs * x.channel_stride;
    T sum = 0;
    for (i64 tap = 0, offset; tap < x.taps; ++tap) {
      const bool is_inside = x.locate(window, tap, offset);
      for (i64 input = 0; input < it.inputs; ++input) {
        const T value = is_inside ? convert<T>(group[offset + input * x.channel_stride]) : T(0);
        sum += value * convert<T>(weights[input * x.taps + tap]);
      }
    }
    it.to.store(element, output, sum);
  });
}

template <class T, class Stored, int RANK> DEVICE void transpose_directly(const Direct<RANK>& it) {
  const Images<RANK>& x = it.images;
  const i64 all_outputs = x.channels / it.inputs * it.outputs;
  for_each_element(it.to.count, x.channels, [&](i64 element, i64 pixel, i64 channel) {
    i64 group = channel;
    const i64 input = peel(group, it.inputs);
    T sum = 0;
    for (i64 tap = 0, window; tap < x.taps; ++tap) {
      if (!x.window_over(pixel, tap, window)) continue;
      for (i64 output = group * it.outputs; output < (group + 1) * it.outputs; ++output) {
        const T weight = convert<T>(pointer<Stored>(it.weights)[(output * it.inputs + input) * x.taps + tap]);
        sum += weight * convert<T>(pointer<Stored>(it.transposed_source)[window * all_outputs + output]);
      }
    }
    it.to.store(element, channel, sum);
  });
}
