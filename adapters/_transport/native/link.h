// Messages between two ranks on one host. Each direction has a pipe for requests and one for data.
#pragma once

#include <stddef.h>

#include "wait.h"

enum {
    TAGS = 1 << 15,
    REQUEST_BYTES = TAGS * sizeof(uint16_t), // at most one request for each tag is open, so this pipe is never full
    DATA_BYTES = 2 << 20,
};

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t count; // of the bytes that have been written, or read
    Futex changes;                               // of the count; the other end also changes it to wake its own thread
} Progress;

typedef struct {
    Progress written, read;
} PipeState;

// What one member receives from the other.
typedef struct {
    PipeState for_requests, for_data;
    _Atomic uint8_t is_sending[TAGS]; // set while the other member's send waits for its recv
    char requests[REQUEST_BYTES];
    char data[DATA_BYTES];
} Inbox;

// One end of a ring of bytes. It keeps its own count, and takes the other's only as far as it makes sense.
typedef struct {
    Progress *own, *other;
    char *bytes;
    uint32_t capacity, count; // the capacity is a power of two
    bool is_writer;
    double spins_until; // 0 until it has to wait
    atomic_bool is_woken;
} Pipe;

// At most one thread sends, and one receives.
typedef struct {
    Inbox *inbox, *outbox;
    Pipe requests_in, data_out; // the sender's
    Pipe requests_out, data_in; // the receiver's
} Link;

void open_link(Link *link, char *memory, int own);

// Whether that many bytes can be written, or read, by the deadline.
bool await_bytes(Pipe *pipe, size_t length, double deadline);

// End the present `await_bytes`, or else the next one that has to wait. Any thread may call it.
void wake_pipe(Pipe *pipe);

// Write or read, as far as the other end allows by the deadline. Returns how many bytes.
size_t transfer(Pipe *pipe, char *bytes, size_t length, double deadline);

// For bytes that are known to have arrived: copy them without taking them, and take them without copying them.
void peek(const Pipe *pipe, char *bytes, size_t length);
void pass(Pipe *pipe, size_t length);

// A message like an earlier one. Its header starts with 8 bytes that say how much is sure to follow.
typedef struct {
    uint16_t tag;
    const char *header;
    char *data;
    size_t header_length, length;
} Message;

// These transfer all of it or none. They fail if another tag has been asked for or another header has come, and at the
// deadline.
bool try_to_send(Link *link, const Message *message, double deadline);
bool try_to_receive(Link *link, const Message *message, double deadline);
