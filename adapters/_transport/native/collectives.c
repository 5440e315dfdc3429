#include "collectives.h"

#include <string.h>

// A peer may change these at any time, so each is read once.
typedef struct {
    Futex round;              // only in a slot's first frame
    _Atomic uint32_t length;  // of the header and data that follow
    _Atomic uint32_t is_only; // whether this first frame is for all peers
    _Atomic uint64_t rounds;  // how many the sender's data takes
    _Alignas(64) char bytes[];
} Frame;

// Below this many bytes of further work, a small all-reduce is not worth a second round.
enum { WORTH_SLICING = 32 << 10, SLICE_ALIGNMENT = 64 };

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t most(size_t a, size_t b) { return a > b ? a : b; }
static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// How much of `length` is left from `start`, up to `limit`.
static size_t part_of(size_t length, size_t start, size_t limit) {
    return start < length ? least(length - start, limit) : 0;
}

static size_t frame_bytes(int size) { return FOR_FRAMES / most((size_t)size - 1, 1) / CACHE_LINE * CACHE_LINE; }

size_t frame_capacity(int size) { return frame_bytes(size) - least(sizeof(Frame), frame_bytes(size)); }

static char *slot_of(const Group *group, int member, uint32_t round) {
    return group->memory + (size_t)member * MEMBER_BYTES + (round & 1) * SLOT_BYTES;
}

static Frame *first_frame(const Group *group, int member, uint32_t round) {
    return (Frame *)slot_of(group, member, round);
}

static Frame *frame_between(const Group *group, int sender, int receiver, uint32_t round) {
    return (Frame *)(slot_of(group, sender, round) +
                     (size_t)(receiver - (receiver > sender)) * frame_bytes(group->size));
}

static Frame *frame_from(const Group *group, int peer, uint32_t round) {
    Frame *first = first_frame(group, peer, round);
    bool is_only = atomic_load_explicit(&first->is_only, memory_order_relaxed);
    return is_only ? first : frame_between(group, peer, group->own, round);
}

// The address of a stream's byte. `contiguous` is cut to how many follow it in the same span.
static char *locate(const Task *task, const Stream *stream, size_t at, size_t *contiguous) {
    size_t low = 0;
    for (size_t high = stream->count - 1; low < high;) {
        size_t middle = (low + high) / 2;
        if (stream->spans[middle].end <= at)
            low = middle + 1;
        else
            high = middle;
    }
    const Span *span = &stream->spans[low];
    *contiguous = least(*contiguous, span->end - at);
    return (char *)((uintptr_t)task->operands[span->operand] + span->offset + at - (low ? span[-1].end : 0));
}

// These two copy up to `limit` bytes, from or to a stream's byte `start`. They stop at its end.
static size_t copy_from(const Task *task, const Stream *stream, size_t start, size_t limit, char *to) {
    size_t length = part_of(stream->length, start, limit);
    for (size_t done = 0, run; (run = length - done); done += run) {
        const char *from = locate(task, stream, start + done, &run);
        memcpy(to + done, from, run);
    }
    return length;
}

static void copy_to(const Task *task, const Stream *stream, size_t start, size_t limit, const char *from) {
    for (size_t done = 0, run; (run = part_of(stream->length, start, limit) - done); done += run) {
        char *to = locate(task, stream, start + done, &run);
        if (to != from + done)
            memcpy(to, from + done, run);
    }
}

// How a step's input is cut. In a sliced all-reduce each member reduces one slice of every chunk, which moves no more
// than a ring does. It writes the result over each peer's row, where the peer collects it in the next round: those
// lines are in its cache already, and any others would first have to be taken from the peers'. Otherwise a chunk is a
// single slice.
typedef struct {
    bool is_sliced;
    size_t input, result; // the bytes of a slice
    size_t chunk;         // in slices
} Cut;

static Cut cut_of(const Group *group, const Step *step) {
    if (!reduces(step->kind)) {
        size_t piece = step->kind == MOVE ? step->piece : FOR_FRAMES;
        return (Cut){false, piece, piece, 1};
    }
    size_t input = step->reduction.input_size, result = step->reduction.result_size, size = (size_t)group->size;
    size_t count = step->piece / most(input, result), length = step->routes[group->own].send.length;
    bool is_sliced = step->kind == ALL_REDUCE && length * (size - 1) > WORTH_SLICING;
    if (is_sliced)
        count = least(count, divide_up(length / input, size * SLICE_ALIGNMENT) * SLICE_ALIGNMENT);
    return (Cut){is_sliced, count * input, count * result, is_sliced ? size : 1};
}

static size_t slice_for(Cut cut, size_t round, int member) {
    return round * cut.chunk + (cut.is_sliced ? (size_t)member : 0);
}

static size_t own_rounds(const Group *group, const Step *step, Cut cut) {
    size_t longest = 0;
    for (int member = 0; member < group->size; member++)
        if (member != group->own || reduces(step->kind))
            longest = most(longest, step->routes[member].send.length);
    return divide_up(longest, cut.input * cut.chunk) + cut.is_sliced;
}

static void write_frames(const Group *group, const Task *task, const Step *step, Cut cut) {
    bool is_shared = step->kind == ALL_REDUCE ? !cut.is_sliced : step->is_shared;
    const Stream *own = &step->routes[group->own].send;
    uint32_t round = group->round + 1;
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->own)
            continue;
        const Route *route = &step->routes[peer];
        Frame *frame = frame_between(group, group->own, peer, round);
        size_t length = task->round == 0 ? route->header.length : 0;
        if (length)
            memcpy(frame->bytes, route->header.bytes, length);
        size_t start = slice_for(cut, task->round, peer) * cut.input;
        length +=
            copy_from(task, step->kind == ALL_REDUCE ? own : &route->send, start, cut.input, frame->bytes + length);
        atomic_store_explicit(&frame->length, (uint32_t)length, memory_order_relaxed);
        atomic_store_explicit(&frame->is_only, is_shared, memory_order_relaxed);
        atomic_store_explicit(&frame->rounds, task->rounds, memory_order_relaxed);
        if (is_shared)
            break;
    }
}

static bool has_posted(const Group *group, int member, uint32_t round) {
    return atomic_load(&first_frame(group, member, round)->round.value) == round;
}

static bool await_posts(Group *group, double deadline) {
    uint32_t round = group->round + 1;
    for (int peer = 0; peer < group->size; peer++) {
        Futex *posted = &first_frame(group, peer, round)->round;
        for (uint32_t seen; peer != group->own && (seen = atomic_load(&posted->value)) != round;) {
            double now = monotonic();
            group->spins_until = group->spins_until ? group->spins_until : now + SPIN_SECONDS;
            if (now >= deadline || !futex_wait(posted, seen, group->spins_until, deadline))
                return false;
        }
    }
    return true;
}

// In a step's first round. Only together do the members know how many rounds there are.
static bool read_headers(const Group *group, Task *task, const Step *step) {
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->own)
            continue;
        Frame *frame = frame_from(group, peer, group->round + 1);
        Header expected = step->routes[peer].expected;
        if (atomic_load_explicit(&frame->length, memory_order_relaxed) < expected.length ||
            (expected.length && memcmp(frame->bytes, expected.bytes, expected.length) != 0))
            return false;
        if (step->kind != EXCHANGE)
            task->rounds = most(task->rounds, atomic_load_explicit(&frame->rounds, memory_order_relaxed));
    }
    return true;
}

static char *data_from(const Group *group, const Task *task, const Step *step, int peer) {
    return frame_from(group, peer, group->round + 1)->bytes + (task->round ? 0 : step->routes[peer].expected.length);
}

static void read_moved(const Group *group, const Task *task, const Step *step, Cut cut) {
    const Route *own = &step->routes[group->own];
    for (size_t done = 0, run; task->round == 0 && (run = own->send.length - done); done += run) {
        const char *from = locate(task, &own->send, done, &run);
        copy_to(task, &own->receive, done, run, from);
    }
    for (int peer = 0; peer < group->size; peer++)
        if (peer != group->own)
            copy_to(task, &step->routes[peer].receive, task->round * cut.input, cut.input,
                    data_from(group, task, step, peer));
}

// The peers' rows are reduced where they lie. The result goes to `scratch`, or else to its stream. Returns its count.
static size_t reduce_slice(const Group *group, const Task *task, const Step *step, Cut cut, char *scratch) {
    const Route *own = &step->routes[group->own];
    const Reduction *how = &step->reduction;
    size_t slice = slice_for(cut, task->round, group->own);
    size_t count = part_of(own->send.length, slice * cut.input, cut.input) / how->input_size;
    for (size_t done = 0, run; (run = count - done); done += run) {
        size_t input = run * how->input_size, result = run * how->result_size;
        for (int peer = 0; peer < group->size; peer++)
            group->rows[step->routes[peer].position] =
                peer == group->own ? locate(task, &own->send, slice * cut.input + done * how->input_size, &input)
                                   : data_from(group, task, step, peer) + done * how->input_size;
        char *out = scratch ? scratch + done * how->result_size
                            : locate(task, &own->receive, slice * cut.result + done * how->result_size, &result);
        run = least(input / how->input_size, result / how->result_size);
        how->kernel(how, group->rows, group->size, out, run);
    }
    return count;
}

static void read_reduced(const Group *group, const Task *task, const Step *step, Cut cut) {
    const Stream *results = &step->routes[group->own].receive;
    if (!cut.is_sliced) {
        if (results->length)
            reduce_slice(group, task, step, cut, NULL);
        return;
    }
    char *scratch = results->length ? NULL : slot_of(group, group->own, 0) + FOR_FRAMES;
    size_t length = reduce_slice(group, task, step, cut, scratch) * step->reduction.result_size;
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->own)
            continue;
        if (scratch)
            memcpy(data_from(group, task, step, peer), scratch, length);
        else
            copy_from(task, results, slice_for(cut, task->round, group->own) * cut.result, length,
                      data_from(group, task, step, peer));
        if (task->round > 0) {
            size_t header = task->round == 1 ? step->routes[peer].header.length : 0;
            const char *answer = frame_between(group, group->own, peer, group->round)->bytes + header;
            copy_to(task, results, slice_for(cut, task->round - 1, peer) * cut.result, cut.result, answer);
        }
    }
}

// Returns DONE once the round has ended.
static State run_round(Group *group, Task *task, double deadline) {
    const Step *step = &task->steps[task->step];
    Cut cut = cut_of(group, step);
    if (task->round == 0)
        task->rounds = own_rounds(group, step, cut);
    if (!group->has_posted) {
        write_frames(group, task, step, cut);
        futex_set(&first_frame(group, group->own, group->round + 1)->round, group->round + 1);
        group->has_posted = true;
        group->spins_until = 0;
    }
    if (!await_posts(group, deadline))
        return PENDING;
    if (atomic_load(&group->is_stopped)) // its call may have raised during the wait
        return STOPPED;
    if (task->step == 0 && task->round == 0)
        atomic_store_explicit(&task->met, monotonic(), memory_order_relaxed);
    if (task->round == 0 && !read_headers(group, task, step))
        return DEVIATED;
    if (!reduces(step->kind))
        read_moved(group, task, step, cut);
    else
        read_reduced(group, task, step, cut);
    group->round++;
    group->has_posted = false;
    if (++task->round >= task->rounds) {
        task->step++;
        task->round = 0;
    }
    return DONE;
}

State advance(Group *group, Task *task, double deadline) {
    if (group->current && group->current != task) // its call has given up halfway
        atomic_store(&group->is_stopped, true);
    group->current = task;
    State state;
    do {
        state = atomic_load(&group->is_stopped) ? STOPPED : run_round(group, task, deadline);
        if (state == DONE && task->step < task->step_count && monotonic() >= deadline)
            state = PENDING;
    } while (state == DONE && task->step < task->step_count);
    if (state != PENDING)
        group->current = NULL;
    return state;
}

bool is_awaited(const Group *group, int member) {
    uint32_t even = atomic_load(&first_frame(group, group->own, 0)->round.value);
    uint32_t odd = atomic_load(&first_frame(group, group->own, 1)->round.value);
    return !has_posted(group, member, odd == even + 1 ? odd : even); // not `group->round`, which another thread may own
}

Header received_from(const Group *group, int peer) {
    Frame *frame = frame_from(group, peer, group->round);
    size_t length = atomic_load_explicit(&frame->length, memory_order_relaxed);
    return (Header){frame->bytes, least(length, frame_capacity(group->size))};
}

static bool has_whole_elements(const Stream *stream, size_t size) {
    for (size_t i = 0; i < stream->count; i++)
        if (stream->spans[i].end % size)
            return false;
    return true;
}

bool is_valid(const Step *step, int size, int own) {
    size_t capacity = frame_capacity(size);
    for (int member = 0; member < size; member++) {
        const Route *route = &step->routes[member];
        size_t sent = step->kind != EXCHANGE ? step->piece : member == own ? 0 : route->send.length;
        size_t received = step->kind != EXCHANGE ? step->piece : member == own ? 0 : route->receive.length;
        if (route->position < 0 || route->position >= size ||
            most(route->header.length + sent, route->expected.length + received) > capacity)
            return false;
    }
    if (!reduces(step->kind))
        return step->kind == EXCHANGE || step->piece > 0;
    const Stream *inputs = &step->routes[own].send, *results = &step->routes[own].receive;
    size_t input = step->reduction.input_size, result = step->reduction.result_size;
    return most(input, result) <= step->piece && step->piece <= FOR_RESULT && has_whole_elements(inputs, input) &&
           has_whole_elements(results, result) &&
           (results->length == 0 || results->length / result == inputs->length / input);
}
