#include "link.h"

#include <string.h>

// The other end is told after this many bytes, so that it copies them while the next are being copied here.
enum { PIECE = 64 << 10 };

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void open_pipe(Pipe *pipe, PipeState *state, char *bytes, uint32_t capacity, bool is_writer) {
    *pipe = (Pipe){.bytes = bytes, .capacity = capacity, .is_writer = is_writer};
    pipe->own = is_writer ? &state->written : &state->read;
    pipe->other = is_writer ? &state->read : &state->written;
}

void open_link(Link *link, char *memory, int own) {
    Inbox *inbox = link->inbox = (Inbox *)memory + own, *outbox = link->outbox = (Inbox *)memory + (1 - own);
    open_pipe(&link->requests_in, &inbox->for_requests, inbox->requests, REQUEST_BYTES, false);
    open_pipe(&link->requests_out, &outbox->for_requests, outbox->requests, REQUEST_BYTES, true);
    open_pipe(&link->data_in, &inbox->for_data, inbox->data, DATA_BYTES, false);
    open_pipe(&link->data_out, &outbox->for_data, outbox->data, DATA_BYTES, true);
}

static size_t available(const Pipe *pipe) {
    uint32_t ahead = atomic_load(&pipe->other->count) - pipe->count + (pipe->is_writer ? pipe->capacity : 0);
    return ahead <= pipe->capacity ? ahead : 0;
}

bool await_bytes(Pipe *pipe, size_t length, double deadline) {
    while (true) {
        uint32_t changes = atomic_load(&pipe->other->changes.value);
        if (available(pipe) >= length) {
            pipe->spins_until = 0;
            return true;
        }
        double now = monotonic();
        pipe->spins_until = pipe->spins_until ? pipe->spins_until : now + SPIN_SECONDS;
        if (now >= deadline || atomic_exchange(&pipe->is_woken, false) ||
            !futex_wait(&pipe->other->changes, changes, pipe->spins_until, deadline))
            return false;
    }
}

void wake_pipe(Pipe *pipe) {
    atomic_store(&pipe->is_woken, true);
    futex_increment(&pipe->other->changes);
}

static size_t offset_of(const Pipe *pipe) { return pipe->count & (pipe->capacity - 1); }

void pass(Pipe *pipe, size_t length) {
    pipe->count += (uint32_t)length;
    atomic_store_explicit(&pipe->own->count, pipe->count, memory_order_release);
    futex_increment(&pipe->own->changes);
}

size_t transfer(Pipe *pipe, char *bytes, size_t length, double deadline) {
    size_t done = 0;
    while (done < length && await_bytes(pipe, 1, deadline)) {
        size_t run = least(least(length - done, available(pipe)), least(PIECE, pipe->capacity - offset_of(pipe)));
        char *in_pipe = pipe->bytes + offset_of(pipe);
        memcpy(pipe->is_writer ? in_pipe : bytes + done, pipe->is_writer ? bytes + done : in_pipe, run);
        done += run;
        pass(pipe, run);
    }
    return done;
}

void peek(const Pipe *pipe, char *bytes, size_t length) {
    size_t run = least(length, pipe->capacity - offset_of(pipe));
    memcpy(bytes, pipe->bytes + offset_of(pipe), run);
    memcpy(bytes + run, pipe->bytes, length - run);
}

static bool await_start(Pipe *pipe, const char *bytes, size_t length, double deadline) {
    size_t run = least(length, pipe->capacity - offset_of(pipe));
    return await_bytes(pipe, length, deadline) && memcmp(bytes, pipe->bytes + offset_of(pipe), run) == 0 &&
           memcmp(bytes + run, pipe->bytes, length - run) == 0;
}

bool try_to_send(Link *link, const Message *message, double deadline) {
    if (!await_start(&link->requests_in, (const char *)&message->tag, sizeof message->tag, deadline) ||
        !await_bytes(&link->data_out, message->header_length + message->length, deadline))
        return false;
    pass(&link->requests_in, sizeof message->tag);
    transfer(&link->data_out, (char *)message->header, message->header_length, 0);
    transfer(&link->data_out, message->data, message->length, 0);
    return true;
}

bool try_to_receive(Link *link, const Message *message, double deadline) {
    Pipe *pipe = &link->data_in;
    if (!await_start(pipe, message->header, least(message->header_length, sizeof(uint64_t)), deadline) ||
        !await_start(pipe, message->header, message->header_length, deadline) ||
        !await_bytes(pipe, message->header_length + message->length, deadline))
        return false;
    pass(pipe, message->header_length);
    transfer(pipe, message->data, message->length, 0);
    return true;
}
