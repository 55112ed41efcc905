// Vectors of the width that this build is for. Arithmetic, comparisons, `mask ? a : b` and `v[lane]`
// come from the compiler's vector extensions; here is what they lack.
#pragma once

#include <cstring>
#include <type_traits>

#include "abi.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Which intrinsics fit a whole vector. Emulated AVX-512 has neither, and takes the portable code.
#if defined(__AVX512F__) && OPRUNTIME_VECTOR_BYTES == 64
#define OPRUNTIME_AVX512 1
#elif defined(__AVX2__) && OPRUNTIME_VECTOR_BYTES == 32
#define OPRUNTIME_AVX2 1
#endif

namespace simd {

constexpr int kVectorBytes = OPRUNTIME_VECTOR_BYTES;
#if OPRUNTIME_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
    typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

template <class To, class From>
OPRUNTIME_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <class T>
OPRUNTIME_INLINE Vec<T> splat(T value) {
    return value - Vec<T>{};  // adding zero would turn -0.0 into 0.0
}

// No load or store here needs an aligned address.
template <class T>
OPRUNTIME_INLINE Vec<T> load(const T* from) {
    Vec<T> value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
OPRUNTIME_INLINE void store(T* to, Vec<T> value) {
    std::memcpy(to, &value, sizeof value);
}

// Whether `FirstLanes::load` is one instruction for floats and doubles, and not a series of copies.
#if defined(OPRUNTIME_AVX512) || defined(OPRUNTIME_AVX2)
constexpr bool kMasksLoads = true;
#else
constexpr bool kMasksLoads = false;
#endif

// The first `count` lanes of a vector, for 0 <= count <= kLanes<T>. The memory of the others is never touched.
template <class T>
class FirstLanes {
public:
#if defined(OPRUNTIME_AVX512)
    OPRUNTIME_INLINE explicit FirstLanes(int64_t count) {
        const int64_t units = count * sizeof(T) / kUnit;
        mask_ = static_cast<decltype(mask_)>(units == 64 ? ~uint64_t{0} : (uint64_t{1} << units) - 1);
    }

    OPRUNTIME_INLINE Vec<T> load(const T* from) const {
        if constexpr (kUnit == 4) return Vec<T>(_mm512_maskz_loadu_epi32(mask_, from));
        else return Vec<T>(_mm512_maskz_loadu_epi8(mask_, from));
    }

    OPRUNTIME_INLINE void store(T* to, Vec<T> value) const {
        if constexpr (kUnit == 4) _mm512_mask_storeu_epi32(to, mask_, __m512i(value));
        else _mm512_mask_storeu_epi8(to, mask_, __m512i(value));
    }

private:
    static constexpr int kUnit = sizeof(T) >= 4 ? 4 : 1;
    std::conditional_t<kUnit == 4, __mmask16, __mmask64> mask_;
#else
    OPRUNTIME_INLINE explicit FirstLanes(int64_t count) : bytes_(count * sizeof(T)) {}

    OPRUNTIME_INLINE Vec<T> load(const T* from) const {
#if defined(OPRUNTIME_AVX2)
        if constexpr (sizeof(T) >= 4) {
            const Vec<int32_t> mask = Vec<int32_t>{0, 4, 8, 12, 16, 20, 24, 28} < splat<int32_t>(bytes_);
            return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(mask)));
        }
#endif
        Vec<T> value{};
        copy(&value, from);
        return value;
    }

    // AVX2 has a masked store, but AMD's processors run it far slower than these few moves.
    OPRUNTIME_INLINE void store(T* to, Vec<T> value) const { copy(to, &value); }

private:
    template <int Piece = kVectorBytes>
    OPRUNTIME_INLINE void copy(void* to, const void* from) const {
        if (bytes_ & Piece) {
            const int64_t done = bytes_ & (kVectorBytes - 1) & -(2 * Piece);
            std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, Piece);
        }
        if constexpr (Piece > sizeof(T)) copy<Piece / 2>(to, from);
    }

    int64_t bytes_;
#endif
};

// a * b + c, rounded once where the instruction set can. The compiler is told never to fuse on its own.
template <class V>
OPRUNTIME_INLINE V multiply_add(V a, V b, V c) {
    [[maybe_unused]] constexpr bool single = std::is_same_v<V, Vec<float>>, twice = std::is_same_v<V, Vec<double>>;
#if defined(OPRUNTIME_AVX512)
    if constexpr (single) return _mm512_fmadd_ps(a, b, c);
    if constexpr (twice) return _mm512_fmadd_pd(a, b, c);
#elif defined(OPRUNTIME_AVX2)
    if constexpr (single) return _mm256_fmadd_ps(a, b, c);
    if constexpr (twice) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
    if constexpr (single) return V(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
    if constexpr (twice) return V(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
#endif
    return a * b + c;
}

// For numbers and vectors. NaN stays NaN.
template <class V>
OPRUNTIME_INLINE V rectify(V value) {
    return V{} > value ? V{} : value;
}

// Calls action(a sum, its row, its first lane) for a tile of sums. Unrolled, they all stay in registers.
template <class V, int Rows, int Vectors, class Action>
OPRUNTIME_INLINE void for_each_sum(V (&sums)[Rows][Vectors], Action action) {
    constexpr int64_t lanes = sizeof(V) / sizeof(sums[0][0][0]);
    OPRUNTIME_UNROLL for (int row = 0; row < Rows; ++row) {
        OPRUNTIME_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
            action(sums[row][vector], row, vector * lanes);
        }
    }
}

// A store to a cache line that another core has read waits until that core gives it up. Asking for lines
// ahead of time overlaps those waits. The addresses need not be valid.
template <int Bytes>
OPRUNTIME_INLINE void prepare_to_write(const void* start) {
#pragma GCC unroll 8
    for (int byte = 0; byte < Bytes; byte += 64) __builtin_prefetch(displaced(start, byte), 1);
}

// Compilers leave this out after a call that passes vectors. Without it, the SSE code of NumPy's loops
// and of whatever follows a kernel can run sixty times slower.
OPRUNTIME_INLINE void leave_wide_code() {
#if defined(__AVX__)
    _mm256_zeroupper();
#endif
}

// Combines the lanes by halves. `combine` is given vectors of ever fewer lanes, and at last two scalars.
template <class V, class Combine>
OPRUNTIME_INLINE auto fold(V value, Combine combine) {
    using T = std::decay_t<decltype(value[0])>;
    constexpr int lanes = sizeof(V) / sizeof(T);
    if constexpr (lanes == 2) {
        return T(combine(T(value[0]), T(value[1])));
    } else {
        Vec<T, lanes / 2> halves[2];
        std::memcpy(halves, &value, sizeof value);
        return fold(combine(halves[0], halves[1]), combine);
    }
}

template <class V>
OPRUNTIME_INLINE auto sum(V value) {
    return fold(value, [](auto a, auto b) { return a + b; });
}

}  // namespace simd
