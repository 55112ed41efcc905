// One thread's matrix product.
//
// b is cut into blocks that stay in the level 2 cache. Each strip of a, which stays in level 1, meets
// every panel of the block in turn, so c is written along its rows and a row-major a is never copied.
#pragma once

#include "gemm_dots.h"
#include "gemm_narrow.h"
#include "gemm_packing.h"
#include "gemm_streams.h"

namespace gemm {

constexpr int64_t kScatterBytes = 256 * 1024;

constexpr int64_t kBandRows = 8 * kTileRows;  // the rows of a that are packed, or of c that are staged, together
constexpr int64_t kFewRows = 4 * kTileRows;   // with so few, reading b takes as long as multiplying by it

// Lays out b as `Packed` describes.
template <class T>
void pack_whole(Matrix<const T> b, int64_t depth, int64_t columns, T* to) {
    const int64_t block_depth = even_piece(depth, kBlockDepth, simd::kGroup<T>);
    for (int64_t level = 0; level < depth; level += block_depth) {
        pack_panels(b.from(level, 0), std::min(block_depth, depth - level), columns,
                    to + level * round_up(columns, kPanel<T>));
    }
}

// A thread's scratch memory.
template <class T>
struct Scratch {
    struct Block {
        const T* start;
        int64_t depth, columns;
    } in_panels;  // of this launch's b

    void pack(const Matrix<const T>& b, int64_t depth, int64_t columns) {
        if (in_panels.start == b.data && in_panels.depth == depth && in_panels.columns == columns) return;
        pack_panels(b, depth, columns, panels);
        in_panels = {b.data, depth, columns};
    }

    alignas(64) T staged[kBandRows * kPanel<T>];
    alignas(64) T transposed[kPanel<T> * kPanel<T>];
    alignas(64) T strips[kBandRows / kTileRows * strip_stride(kBlockDepth)];
    alignas(64) T panels[kLevel2Bytes / sizeof(T)];
    static_assert(kMostDotRows * (kDotDepth<T> + 32) * sizeof(T) <= kLevel2Bytes && kStreamedSumsBytes < kLevel2Bytes);
};

// Writes out one panel of a band that the tiles could not store themselves.
template <class T>
void finish_staged(Scratch<T>& scratch, int64_t rows, int64_t columns, const Output<T>& out) {
    constexpr int64_t panel = kPanel<T>;
    if (out.c.column_stride == 1) return finish(scratch.staged, panel, rows, columns, out);
    for (int64_t row = 0; row < rows; row += panel) {
        const int64_t height = std::min(panel, rows - row);
        pack_panels<T>({scratch.staged + row * panel, 1, panel}, columns, height, scratch.transposed);
        finish(scratch.transposed, panel, columns, height, out.from(row, 0).transposed());
    }
}

// A band of rows times a block of b. `tiles` describes the block, but for a ragged edge that is packed apart.
template <class T>
OPRUNTIME_INLINE void multiply_band(Tiles<T>& tiles, Matrix<const T> a, int64_t rows, int64_t columns,
                                    int64_t first_column, const Output<T>& out, const T* packed_edge,
                                    Scratch<T>& scratch) {
    constexpr int64_t panel = kPanel<T>, lanes = simd::kLanes<T>;
    const bool is_staged = !out.has_adjacent_columns();
    const T* const b = tiles.b;
    const int64_t b_row_stride = tiles.b_row_stride;
    for (int64_t column = first_column, width; column < columns; column += tiles.panels * width) {
        const int64_t skipped = column % panel;
        width = std::min(panel - skipped, columns - column);
        tiles.panels = is_staged || width < panel ? 1 : (columns - column) / panel;
        tiles.a = a;
        tiles.b = b + column / panel * tiles.panel_steps.b + skipped;
        if (packed_edge && width % lanes != 0) tiles.b = packed_edge + skipped, tiles.b_row_stride = panel;
        tiles.c = is_staged ? scratch.staged : out.c.data + column;
        tiles.c_stride = is_staged ? panel : out.c.row_stride;
        tiles.addend = is_staged ? nullptr : out.addend.at(0, column);
        tiles.addend_stride = is_staged ? 0 : out.addend.row_stride;
        tiles.relu = out.relu && !is_staged;
        multiply_rows(tiles, rows, width);
        if (is_staged) finish_staged(scratch, rows, width, out.from(0, column));
    }
    tiles.b = b;
    tiles.b_row_stride = b_row_stride;
}

// How a problem is cut into blocks, and which operands are copied.
struct Blocking {
    int64_t depth, columns;
    bool reads_b_in_place, packs_a;
};

template <class T>
OPRUNTIME_INLINE Blocking choose_blocking(const Problem<T>& problem) {
    constexpr int64_t panel = kPanel<T>, size = sizeof(T);
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const int64_t b_bytes = depth * columns * size;
    const bool b_is_as_good_as_packed =
        b.row_stride == panel || (b_bytes <= kLevel1Bytes && stays_in_level_1<T>(depth, b.row_stride));
    const bool b_is_read_seldom = rows <= (b_bytes <= kLevel2Bytes / 2 ? kBandRows : kFewRows);
    Blocking blocking;
    blocking.reads_b_in_place = !packed.data && b.column_stride == 1 && (b_is_as_good_as_packed || b_is_read_seldom);

    // Reading a large b in place, a few rows at a time, gives the prefetcher streams that it can follow.
    const bool is_shallow = blocking.reads_b_in_place && b_bytes > kLevel2Bytes && columns > 2 * panel;
    // A transposed a is read a cache line for each step, so it is copied if those lines do not stay in level 2.
    // That happens once for each block of columns, which a lesser depth makes wider.
    const int64_t deepest = a.column_stride == 1 || packed.data ? kBlockDepth : kBlockDepth / 2;
    blocking.depth = even_piece(depth, is_shallow ? 32 : deepest, simd::kGroup<T>);
    const bool a_is_scattered = blocking.depth * std::abs(a.column_stride) * size > kScatterBytes;

    // A block of packed b shares the cache with the next, which is fetched meanwhile.
    const int64_t room = !packed.data ? kLevel2Bytes : rows <= kFewRows ? kLevel1Bytes : kLevel2Bytes / 2;
    const int64_t panel_bytes = blocking.depth * panel * size;
    blocking.columns = ceil_div(columns, panel) * panel_bytes <= room
                           ? columns
                           : even_piece(columns, std::max<int64_t>(1, room / panel_bytes) * panel, panel);

    blocking.packs_a = a_is_scattered && blocking.columns >= std::max<int64_t>(64, 2 * panel);
    return blocking;
}

// Has the tiles fetch a block, each a cache line's worth of columns or else one column.
template <class T>
Lookahead lookahead(const Matrix<const T>& block, int64_t depth, int64_t columns) {
    constexpr int64_t size = sizeof(T);
    if (block.column_stride == 1) return {block.data, block.row_stride * size, 64, ceil_div(columns * size, 64) + 1};
    return {block.data, block.row_stride * size, block.column_stride * size, columns};
}

template <class T>
void multiply_blocked(const Problem<T>& problem, Scratch<T>& scratch) {
    constexpr int64_t panel = kPanel<T>, size = sizeof(T);
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    const auto [block_depth, block_columns, reads_b_in_place, packs_a] = choose_blocking(problem);
    Tiles<T> tiles;
    tiles.fetches_c = threads::has_company() || rows * columns * size > kLevel2Bytes / 2;
    for (int64_t level = 0; level < depth; level += block_depth) {
        const int64_t levels = tiles.depth = std::min(block_depth, depth - level);
        const Output<T> term = out.term(level == 0, level + levels == depth);
        tiles.a_strip_stride = packs_a ? strip_stride(levels) : 0;
        tiles.b_row_stride = reads_b_in_place ? b.row_stride : panel;
        tiles.panel_steps = {0, reads_b_in_place ? panel : levels * panel, panel, panel};
        for (int64_t column = 0; column < columns; column += block_columns) {
            const int64_t width = std::min(block_columns, columns - column);
            const T* packed_edge = nullptr;
            if (packed.data) {
                tiles.b = packed.at(level, levels, column);
                const T* next = column + width < columns ? packed.at(level, levels, column + width)
                                : level + levels < depth
                                    ? packed.at(level + levels, std::min(levels, depth - level - levels), 0)
                                    : packed.at(0, block_depth, columns);
                const int64_t step = std::min<int64_t>(64, ceil_div(panel * size, ceil_div(rows, kTileRows)));
                tiles.ahead = {next, step, levels * step, INT64_MAX};
            } else if (!reads_b_in_place) {
                scratch.pack(b.from(level, column), levels, width);
                tiles.b = scratch.panels;
            } else {
                tiles.b = b.at(level, column);
                if (!simd::kMasksLoads && width % simd::kLanes<T> != 0) {
                    scratch.pack(b.from(level, column + width - width % panel), levels, width % panel);
                    packed_edge = scratch.panels;
                }
            }
            const int64_t wanted_rows = std::min(rows, column + width - out.diagonal);
            for (int64_t row = 0, height; row < wanted_rows; row += height) {
                const int64_t diagonal = row + out.diagonal - column;
                height = std::min(diagonal + kBandRows > 0 ? 2 * kTileRows : kBandRows, wanted_rows - row);
                Matrix<const T> band = a.from(row, level);
                if (packs_a) {
                    pack_strips(band, height, levels, scratch.strips);
                    band = {scratch.strips, 1, kTileRows};
                }
                const int64_t first_column = std::max<int64_t>(diagonal, 0) / simd::kLanes<T> * simd::kLanes<T>;
                if (!packed.data && wanted_rows > 4 * kBandRows && row + height < wanted_rows) {
                    if (packs_a || a.column_stride == 1)
                        tiles.ahead = lookahead(a.from(row + height, level).transposed(), levels, kBandRows);
                } else if (!packed.data && (row == 0 || wanted_rows > 4 * kBandRows)) {
                    const bool is_last = column + width == columns;
                    if (!is_last || level + levels < depth)
                        tiles.ahead = lookahead(is_last ? b.from(level + levels, 0) : b.from(level, column + width),
                                                levels, width);
                }
                multiply_band(tiles, band, height, width, first_column, term.from(row, column), packed_edge, scratch);
            }
        }
    }
}

template <class T>
void multiply_serially(const Problem<T>& problem, Scratch<T>& scratch) {
    if (problem.depth == 0) {
        const T zeros[kPanel<T>] = {};
        for (int64_t column = 0; column < problem.columns; column += kPanel<T>) {
            finish(zeros, 0, problem.rows, std::min(kPanel<T>, problem.columns - column), problem.out.from(0, column));
        }
    } else if (suits_narrow_rows(problem)) {
        multiply_narrow(problem);
    } else if (suits_dot_products(problem)) {
        scratch.in_panels = {};
        multiply_by_dot_products(problem, scratch.panels);
    } else if (suits_streams(problem)) {
        scratch.in_panels = {};
        multiply_by_streams(problem, scratch.panels);
    } else {
        multiply_blocked(problem, scratch);
    }
}

}  // namespace gemm
