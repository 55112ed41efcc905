// The kernel that runs fused loops: it shares them among threads, and walks each over its tiles. See Note [Tiles].
#include <cstring>
#include <mutex>

#include "loop.h"
#include "simd.h"
#include "threads.h"

namespace loop {
namespace {

constexpr int64_t kGrain = 64;           // the inner axis is cut at multiples of this, so that tiles hold whole vectors
constexpr int64_t kSmallLoop = 2500000;  // picoseconds; a shorter loop stays on one thread
constexpr int64_t kSmallScratch = 3072;  // bytes; this much is quicker to take from the stack
// Spare elements after each slot. They keep slots out of each other's cache sets, and `expand` writes to them.
constexpr int64_t kSlotPadding = 16;

constexpr int64_t whole_lines(int64_t bytes) { return (bytes + 63) & -64; }

// Steps that run for each tile of rows: once, or on each chunk of those rows.
struct Stage {
    int64_t per_chunk;
    List<Step> steps;
};

// The scratch slots of the values that span the same tile axes.
struct Slots {
    int64_t spans_outer, spans_inner;
    List<int64_t> itemsizes;
    int64_t total_itemsize;
};

struct Program {
    int64_t rank;      // the last two axes are the outer and the inner one
    int64_t row_axes;  // a bit for each axis that numbers rows
    int64_t tile_elements, least_outer, least_inner;
    int64_t shared_axis;  // threads take runs of it
    int64_t parts;        // how many runs, or 0 for one per thread
    int64_t picoseconds;  // for one element
    int64_t operand_count;
    List<int64_t> partial_itemsizes;  // of the last operands, of which each part has its own copy
    int64_t zeroes_partials;
    List<char*> constants;
    List<Slots> slots;
    int64_t view_count;  // the operands, the constants, then the slots
    int64_t spill_bytes;
    List<Step> setup;
    List<Stage> stages;
};

// One loop's words: this header, its sizes, and for each operand an address and its strides in bytes.
struct Loop {
    const Program* program;
    const char* code;
    int64_t partial_count, partial_stride;  // in elements

    const int64_t* sizes() const { return reinterpret_cast<const int64_t*>(this + 1); }
    const int64_t* operand(int64_t index) const { return sizes() + program->rank + index * (program->rank + 1); }
    const Loop* next() const { return reinterpret_cast<const Loop*>(operand(program->operand_count)); }

    int64_t picoseconds() const {
        int64_t total = program->picoseconds;
        for (int64_t axis = 0; axis < program->rank; ++axis) total *= sizes()[axis];
        return total;
    }
};

// Runs one of the parts into which a loop is cut along its shared axis.
class Walk {
public:
    Walk(const Loop& loop, int64_t part, int64_t parts) : loop_(loop), program_(*loop.program), part_(part) {
        frame_.has_company = parts > 1 && loop.picoseconds() >= 2 * kSmallLoop && threads::has_company();
        frame_.code = loop.code;
        const int64_t grain = program_.shared_axis == inner_axis() ? kGrain / 4 : 1;
        range_ = threads::share(loop.sizes()[program_.shared_axis], part, parts, grain);
        choose_tile();
    }

    int run(Status* status) {
        if (!make_views()) return kOutOfMemory;
        int64_t elements = 1;
        for (int64_t axis = 0; axis < program_.rank; ++axis) elements *= size(axis);
        if (elements == tile_.outer * tile_.inner) {
            run_steps(program_.setup);
            for (const Stage& stage : program_.stages) run_steps(stage.steps);
        } else {
            run_tiles();
        }
        simd::leave_wide_code();
        if (!frame_.faulted) return kDone;
        *status = frame_.fault;
        return kFault;
    }

private:
    int64_t inner_axis() const { return program_.rank - 1; }
    int64_t outer_axis() const { return program_.rank - 2; }
    bool numbers_rows(int64_t axis) const { return program_.row_axes >> axis & 1; }

    int64_t size(int64_t axis) const {
        return axis == program_.shared_axis ? range_.end - range_.begin : loop_.sizes()[axis];
    }

    void run_tiles() {
        for (int64_t axis = 0; axis < program_.rank; ++axis) {
            if (numbers_rows(axis) && size(axis) == 0) return;
        }
        run_steps(program_.setup);
        for_each_tile(0, true, [this] {
            for (const Stage& stage : program_.stages) {
                if (stage.per_chunk) for_each_tile(0, false, [&] { run_steps(stage.steps); });
                else run_steps(stage.steps);
            }
        });
    }

    void choose_tile() {
        tile_ = {size(outer_axis()), size(inner_axis())};
        const int64_t room = program_.tile_elements;
        if (tile_.outer * tile_.inner > room) {
            const int64_t least_outer = std::min(tile_.outer, program_.least_outer);
            tile_.inner = std::min(tile_.inner, std::max(program_.least_inner, room / least_outer / kGrain * kGrain));
            tile_.outer = std::min(tile_.outer, std::max(least_outer, room / tile_.inner));
        }
        extent_.outer = tile_.outer = std::max<int64_t>(tile_.outer, 1);
        extent_.inner = tile_.inner = std::max<int64_t>(tile_.inner, 1);
    }

    int64_t capacity(const Slots& slots) const {
        const int64_t elements = (slots.spans_outer ? tile_.outer : 1) * (slots.spans_inner ? tile_.inner : 1);
        return (elements + 2 * kSlotPadding - 1) & -kSlotPadding;
    }

    bool make_views() {
        const int64_t view_bytes = whole_lines(program_.view_count * sizeof(View));
        int64_t bytes = view_bytes + program_.spill_bytes;
        for (const Slots& slots : program_.slots) bytes += whole_lines(capacity(slots) * slots.total_itemsize);
        char* memory = small_scratch_;
        if (bytes > kSmallScratch) memory = static_cast<char*>(threads::scratch(threads::Owner::kTask, bytes));
        if (memory == nullptr) return false;
        frame_.views = reinterpret_cast<View*>(memory + program_.spill_bytes);
        frame_.faulted = false;

        View* view = point_at_operands();
        for (char* constant : program_.constants) *view++ = {constant, 0, 0};
        char* unused = memory + program_.spill_bytes + view_bytes;
        for (const Slots& slots : program_.slots) {
            const int64_t count = capacity(slots), pitch = slots.spans_outer * (slots.spans_inner ? tile_.inner : 1);
            char* slot = unused;
            for (const int64_t itemsize : slots.itemsizes) {
                *view++ = {slot, pitch * itemsize, slots.spans_inner * itemsize};
                slot += count * itemsize;
            }
            unused += whole_lines(count * slots.total_itemsize);
        }
        return true;
    }

    // Returns the view after the last operand's.
    View* point_at_operands() {
        const int64_t rank = program_.rank, shared_axis = program_.shared_axis, begin = range_.begin;
        View* const end = frame_.views + program_.operand_count;
        const int64_t* words = loop_.operand(0);
        for (View* view = frame_.views; view != end; ++view, words += rank + 1) {
            *view = {pointer<char>(words[0] + begin * words[1 + shared_axis]), words[rank - 1], words[rank]};
        }
        View* partial = end - program_.partial_itemsizes.size;
        for (const int64_t itemsize : program_.partial_itemsizes) {
            partial->data = displaced(partial->data, part_ * loop_.partial_stride * itemsize);
            if (program_.zeroes_partials) std::fill_n(partial->data, loop_.partial_count * itemsize, char{});
            ++partial;
        }
        return end;
    }

    // Calls `body` at each place along the row axes, or along the others, and leaves the views where they were.
    template <class Body>
    void for_each_tile(int64_t axis, bool rows, const Body& body) {
        while (axis < program_.rank && numbers_rows(axis) != rows) ++axis;
        if (axis == program_.rank) return body();
        int64_t unused;
        int64_t& count = axis == inner_axis() ? extent_.inner : axis == outer_axis() ? extent_.outer : unused;
        const int64_t tile = axis == inner_axis() ? tile_.inner : axis == outer_axis() ? tile_.outer : 1;
        const int64_t total = size(axis);
        if (total == 0) return;
        int64_t done = 0;
        for (;; done += tile) {
            count = std::min(tile, total - done);
            if (axis == inner_axis()) body();
            else for_each_tile(axis + 1, rows, body);
            if (done + tile >= total) break;
            move(axis, tile);
        }
        if (done != 0) move(axis, -done);
    }

    void move(int64_t axis, int64_t distance) {
        const int64_t pitch = program_.rank + 1;
        const int64_t* stride = loop_.operand(0) + 1 + axis;
        View* const end = frame_.views + program_.operand_count;
        for (View* view = frame_.views; view != end; ++view, stride += pitch) {
            view->data = displaced(view->data, distance * *stride);
        }
    }

    OPRUNTIME_INLINE void run_steps(List<Step> steps) {
        for (const Step& step : steps) {
            step.routine(step, frame_, {step.spans_outer ? extent_.outer : 1, step.spans_inner ? extent_.inner : 1});
        }
    }

    const Loop& loop_;
    const Program& program_;
    const int64_t part_;
    threads::Range range_;
    Extent tile_, extent_;  // of a full tile, and of the current one
    Frame frame_;
    alignas(64) char small_scratch_[kSmallScratch];
};

// The independent loops of one launch. Every task takes a part of each long loop, and some short loops whole.
class Launch {
public:
    explicit Launch(const int64_t* words) : count_(words[0]), first_(reinterpret_cast<const Loop*>(words + 1)) {
        bool has_fixed_parts = false;
        const Loop* loop = first_;
        for (int64_t index = 0; index < count_; ++index, loop = loop->next()) {
            const int64_t time = loop->picoseconds();
            total_ += time;
            if (time < kSmallLoop) small_total_ += time;
            else has_fixed_parts |= loop->program->parts != 0;
        }
        tasks_ = total_ < kSmallLoop ? 1 : threads::worthwhile(1e-3 * total_);
        if (tasks_ > 1 && !has_fixed_parts) tasks_ *= threads::pieces(1e-3 * total_ / tasks_ / count_);
    }

    int run(Status* status) const { return tasks_ == 1 ? run_alone(status) : run_shared(status); }

private:
    int run_alone(Status* status) const {
        const Loop* loop = first_;
        for (int64_t index = 0; index < count_; ++index, loop = loop->next()) {
            const int outcome = run_parts(*loop, 0, std::max<int64_t>(loop->program->parts, 1), status);
            if (outcome != kDone) return outcome;
        }
        return kDone;
    }

    __attribute__((noinline)) int run_shared(Status* status) const {
        const threads::Expected duration(1e-3 * total_);
        std::mutex mutex;
        int outcome = kDone;
        int64_t first_failed = tasks_;
        threads::parallel_for(tasks_, [&, launch = *this](int64_t task) {
            Status fault{};
            const int result = launch.run_task(task, &fault);
            if (result == kDone) return;
            std::lock_guard lock(mutex);
            if (task > first_failed) return;
            first_failed = task;
            outcome = result;
            *status = fault;
        });
        return outcome;
    }

    int run_task(int64_t task, Status* status) const {
        int64_t small_before = 0;
        const Loop* loop = first_;
        for (int64_t index = 0; index < count_; ++index, loop = loop->next()) {
            int64_t parts = loop->program->parts, first_part = task;
            if (const int64_t time = loop->picoseconds(); time < kSmallLoop) {
                const int64_t owner = (small_before + time / 2) * tasks_ / (small_total_ + 1);
                small_before += time;
                parts = std::max<int64_t>(parts, 1);
                first_part = (task + tasks_ - owner) % tasks_;
            }
            const int outcome = run_parts(*loop, first_part, parts == 0 ? tasks_ : parts, status);
            if (outcome != kDone) return outcome;
        }
        return kDone;
    }

    // Of the loop's `parts`, those that fall to the same task as the first.
    int run_parts(const Loop& loop, int64_t first, int64_t parts, Status* status) const {
        for (int64_t part = first; part < parts; part += tasks_) {
            if (const int outcome = Walk(loop, part, parts).run(status); outcome != kDone) return outcome;
        }
        return kDone;
    }

    int64_t count_;
    const Loop* first_;
    int64_t total_ = 0, small_total_ = 0;  // picoseconds
    int64_t tasks_;
};

}  // namespace
}  // namespace loop

// The words are the number of loops, then each loop's.
OPRUNTIME_KERNEL(run_loops) { return loop::Launch(words).run(status); }
