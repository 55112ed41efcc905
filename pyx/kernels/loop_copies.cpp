// Routines that only move elements, and so care for nothing but their size.
#include <algorithm>
#include <utility>

#include "loop.h"
#include "vector_bytes.h"

namespace loop {
namespace {

using simd::Vec;

using Pair = std::array<uint64_t, 2>;

template <class T>
OPRUNTIME_INLINE T read(const char* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
OPRUNTIME_INLINE void write(char* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// Covers `bytes` with pieces that may overlap, calling `move(offset, size)` with the size as a constant.
template <int Least, int Piece = simd::kVectorBytes, class Move>
OPRUNTIME_INLINE void cover(int64_t bytes, const Move& move) {
    constexpr std::integral_constant<int, Piece> piece;
    if (bytes >= Piece) {
        if constexpr (Piece == simd::kVectorBytes) {
#pragma GCC unroll 2
            for (int64_t offset = 0; offset < bytes - Piece; offset += Piece) move(offset, piece);
        } else {
            move(0, piece);
        }
        move(bytes - Piece, piece);
    } else if constexpr (Piece > Least) {
        cover<Least, Piece / 2>(bytes, move);
    }
}

template <class T, size_t... Lane>
OPRUNTIME_INLINE Vec<T> reversed(Vec<T> values, std::index_sequence<Lane...>) {
    return Vec<T>{values[sizeof...(Lane) - 1 - Lane]...};
}

// Every other element from `from` on. The two loads overlap by one, so that nothing past the last is read.
template <class T, size_t... Lane>
OPRUNTIME_INLINE Vec<T> alternate(const char* from, std::index_sequence<Lane...>) {
    const Vec<T> front = read<Vec<T>>(from), back = read<Vec<T>>(from + sizeof front - sizeof(T));
    constexpr size_t lanes = sizeof...(Lane);
    return Vec<T>{(2 * Lane < lanes ? front[2 * Lane % lanes] : back[(2 * Lane + 1) % lanes])...};
}

template <class T>
OPRUNTIME_INLINE void copy_run(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t count) {
    constexpr int64_t size = sizeof(T);
    if (to_stride == size && from_stride == size) {
        if (count * size >= 2048) return void(std::memcpy(to, from, count * size));
        return cover<size>(count * size, [&](int64_t at, auto piece) { std::memcpy(to + at, from + at, piece); });
    }
    if constexpr (std::is_integral_v<T>) {
        if (to_stride == size && from_stride == 0) {
            const Vec<T> values = simd::splat(read<T>(from));
            return cover<size>(count * size, [&](int64_t at, auto piece) { std::memcpy(to + at, &values, piece); });
        }
    }
    if constexpr (size == 4 || size == 8) {
        constexpr int64_t lanes = simd::kLanes<T>;
        for (; to_stride == size && from_stride == -size && count >= lanes; count -= lanes) {
            from -= lanes * size;
            write(to, reversed<T>(read<Vec<T>>(from + size), std::make_index_sequence<lanes>{}));
            to += lanes * size;
        }
        for (; to_stride == size && from_stride == 2 * size && count >= lanes; count -= lanes) {
            write(to, alternate<T>(from, std::make_index_sequence<lanes>{}));
            from += 2 * lanes * size;
            to += lanes * size;
        }
    }
#pragma GCC unroll 4
    for (; count > 0; --count, from += from_stride, to += to_stride) write(to, read<T>(from));
}

// Copies a square of 16-byte lines, turning it over.
template <class T>
OPRUNTIME_INLINE void transpose_square(const char* from, int64_t from_pitch, char* to, int64_t to_pitch) {
    using Line = Vec<T, 16 / sizeof(T)>;
    const Line a = read<Line>(from), b = read<Line>(from + from_pitch);
    if constexpr (sizeof(T) == 8) {
        write(to, Line{a[0], b[0]});
        write(to + to_pitch, Line{a[1], b[1]});
    } else {
        const Line c = read<Line>(from + 2 * from_pitch), d = read<Line>(from + 3 * from_pitch);
        const Line ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
        const Line cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
        using Halves = Vec<uint64_t, 2>;
        write(to, Halves{Halves(ab_low)[0], Halves(cd_low)[0]});
        write(to + to_pitch, Halves{Halves(ab_low)[1], Halves(cd_low)[1]});
        write(to + 2 * to_pitch, Halves{Halves(ab_high)[0], Halves(cd_high)[0]});
        write(to + 3 * to_pitch, Halves{Halves(ab_high)[1], Halves(cd_high)[1]});
    }
}

// The source has `lines` contiguous lines of `length` elements. The last squares overlap those before them.
template <class T>
void transpose(const char* from, int64_t from_pitch, char* to, int64_t to_pitch, int64_t lines, int64_t length) {
    constexpr int64_t size = sizeof(T), side = 16 / size;
    for (int64_t next = 0; next < length; next += side) {
        const int64_t place = std::min(next, length - side);
        const auto turn = [&](int64_t line) {
            transpose_square<T>(from + line * from_pitch + place * size, from_pitch,
                                to + place * to_pitch + line * size, to_pitch);
        };
#pragma GCC unroll 2
        for (int64_t line = 0; line < lines - side; line += side) turn(line);
        turn(lines - side);
    }
}

template <class T>
void copy(const Step& step, const Frame& frame, Extent extent) {
    constexpr int64_t size = sizeof(T);
    if constexpr (size == 4 || size == 8) {
        const View &from = frame.views[step.views[0]], &to = frame.views[step.views[1]];
        if (std::min(extent.outer, extent.inner) >= 16 / size) {
            if (from.outer == size && to.inner == size && from.inner != 0) {
                return transpose<T>(from.data, from.inner, to.data, to.outer, extent.inner, extent.outer);
            }
            if (from.inner == size && to.outer == size) {
                return transpose<T>(from.data, from.outer, to.data, to.inner, extent.outer, extent.inner);
            }
        }
    }
    for_each_run<2>(step, frame, extent, [](auto data, auto strides, int64_t count) {
        copy_run<T>(data[0], strides[0], data[1], strides[1], count);
    });
}

// The views are the table, the offsets from it in elements, and the result. After a failed check the index is 0, which
// an empty table lacks; and nothing will look at the results.
template <class T>
void gather(const Step& step, const Frame& frame, Extent extent) {
    if (frame.faulted) return;
    for_each_run<3>(step, frame, extent, [](auto data, auto strides, int64_t count) __attribute__((always_inline)) {
        const auto source = [&](int64_t at, int64_t table_stride, int64_t offset_stride) {
            return displaced(data[0],
                             at * table_stride + read<int64_t>(data[1] + at * offset_stride) * int64_t{sizeof(T)});
        };
        if (strides[1] == 0) return copy_run<T>(source(0, 0, 0), strides[0], data[2], strides[2], count);
        const auto run = [&](int64_t table_stride, int64_t offset_stride,
                             int64_t result_stride) __attribute__((always_inline)) {
#pragma GCC unroll 8
            for (int64_t at = 0; at < count; ++at) {
                write(data[2] + at * result_stride, read<T>(source(at, table_stride, offset_stride)));
            }
        };
        if (strides[0] == 0 && strides[1] == 8 && strides[2] == sizeof(T)) run(0, 8, sizeof(T));
        else run(strides[0], strides[1], strides[2]);
    });
}

// Broadcasts a value that varies along one tile axis over a slot. A line's last vector runs on into the
// next line or the slot's padding, so those go first.
template <class T>
void expand(const Step& step, const Frame& frame, Extent extent) {
    constexpr int64_t lanes = simd::kLanes<T>;
    const View from = frame.views[step.views[0]], to = frame.views[step.views[1]];
    for (int64_t at = (extent.inner - 1) & -lanes; at >= 0; at -= lanes) {
        if (from.inner == 0) {
            for (int64_t line = 0; line < extent.outer; ++line) {
                simd::store(to.line<T>(line) + at, simd::splat(*from.line<T>(line)));
            }
        } else {
            const Vec<T> values = simd::FirstLanes<T>(std::min(lanes, extent.inner - at)).load(from.line<T>(0) + at);
            for (int64_t line = 0; line < extent.outer; ++line) simd::store(to.line<T>(line) + at, values);
        }
    }
}

// Does as many whole vectors as it can of a `where` whose choices are contiguous or scalars, and returns how far it
// got.
template <class T>
int64_t choose_vectors(std::array<char*, 4> data, std::array<int64_t, 4> strides, int64_t count) {
    constexpr int64_t lanes = simd::kLanes<T>, size = sizeof(T);
    if (count < lanes || strides[0] != 1 || strides[3] != size) return 0;
    Vec<T> scalars[2];
    for (int index = 1; index <= 2; ++index) {
        if (strides[index] != 0 && strides[index] != size) return 0;
        scalars[index - 1] = simd::splat(read<T>(data[index]));
        if (strides[index] == 0) data[index] = reinterpret_cast<char*>(&scalars[index - 1]);
    }
    int64_t at = 0;
    for (; at + lanes <= count; at += lanes) {
        const auto mask = simd::widen_bytes<T>(simd::load_low<lanes>(reinterpret_cast<int8_t*>(data[0] + at)));
        const auto yes = read<Vec<T>>(data[1] + at * strides[1]), no = read<Vec<T>>(data[2] + at * strides[2]);
        write(data[3] + at * size, mask == 0 ? no : yes);
    }
    return at;
}

template <class T>
void where(const Step& step, const Frame& frame, Extent extent) {
    for_each_run<4>(step, frame, extent, [](auto data, auto strides, int64_t count) {
        int64_t at = 0;
        if constexpr (sizeof(T) == 4 || sizeof(T) == 8) at = choose_vectors<T>(data, strides, count);
        for (; at < count; ++at) {
            const char* const choices[] = {data[2] + at * strides[2], data[1] + at * strides[1]};
            write(data[3] + at * strides[3], read<T>(choices[data[0][at * strides[0]] != 0]));
        }
    });
}

}  // namespace

OPRUNTIME_ROUTINE(copy_1) { copy<uint8_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(copy_2) { copy<uint16_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(copy_4) { copy<uint32_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(copy_8) { copy<uint64_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(copy_16) { copy<Pair>(step, frame, extent); }
OPRUNTIME_ROUTINE(gather_1) { gather<uint8_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(gather_2) { gather<uint16_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(gather_4) { gather<uint32_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(gather_8) { gather<uint64_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(gather_16) { gather<Pair>(step, frame, extent); }
OPRUNTIME_ROUTINE(expand_4) { expand<uint32_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(expand_8) { expand<uint64_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(where_1) { where<uint8_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(where_2) { where<uint16_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(where_4) { where<uint32_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(where_8) { where<uint64_t>(step, frame, extent); }
OPRUNTIME_ROUTINE(where_16) { where<Pair>(step, frame, extent); }

}  // namespace loop
