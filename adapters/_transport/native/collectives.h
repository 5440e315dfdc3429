// Collectives between the members on one host.
//
// They run in rounds. In a round each member writes to a slot of its own, posts the round's number there, waits for
// every peer's post, and reads their slots. Successive rounds use two slots in turn, so a member overwrites one only
// after all peers have posted in the next round, when they have finished reading it.
//
// A member posts only once it has written, and one that has stopped never writes again. So no peer can read half a
// value. Reading a peer's own memory (`process_vm_readv`) would save a copy, but needs ptrace rights, and could read a
// tensor that a peer which has timed out is already changing.
//
// No address or length is taken from the shared memory unchecked, whatever a peer has written there.
#pragma once

#include "arithmetic.h"
#include "wait.h"

enum {
    FOR_FRAMES = 2 << 20, // a slot has a frame for each peer, or one for all
    FOR_RESULT = 1 << 19, // and room for a reduced slice, if its owner gets no result
    SLOT_BYTES = FOR_FRAMES + FOR_RESULT,
    MEMBER_BYTES = 2 * SLOT_BYTES,
};

// Bytes of one of a task's operands. A stream is the spans of several tensors, one after another.
typedef struct {
    size_t operand, offset;
    size_t end; // in the stream
} Span;

typedef struct {
    Span *spans;
    size_t count, length;
} Stream;

typedef struct {
    const char *bytes;
    size_t length;
} Header;

// What a step has for one member. A reduction's input and result are this member's own `send` and `receive`.
typedef struct {
    Stream send, receive;
    Header header;   // it is sent before the data, in the first round
    Header expected; // what the member's header must be, and its data follow
    int position;    // of its row in a reduction
} Route;

// An exchange is a move that takes one round, whatever the peers have called.
typedef enum { EXCHANGE, MOVE, ALL_REDUCE, REDUCE_SCATTER } Kind;

static inline bool reduces(Kind kind) { return kind == ALL_REDUCE || kind == REDUCE_SCATTER; }

typedef struct {
    Kind kind;
    bool is_shared; // every peer gets what the first one does
    size_t piece;   // the most bytes of data that one member passes to another in a round
    Reduction reduction;
    Route *routes;
} Step;

typedef enum {
    PENDING,
    LAUNCHED, // see `runner.h`
    DONE,
    DEVIATED, // a header was not the expected one. Nothing has been received, and the next task repeats the round
    STOPPED,
} State;

// Steps with their operands' addresses, and how far they have got.
typedef struct Task {
    const Step *steps;
    size_t step_count;
    char *const *operands;
    size_t step, round, rounds;
    _Atomic double met; // when all members had posted in the first round
    _Atomic State state;
    struct Task *next;
} Task;

// This member's view of the memory. One thread at a time runs tasks on it.
typedef struct {
    char *memory;
    int size, own;
    const char **rows; // scratch, one for each member
    uint32_t round;    // how many have ended
    bool has_posted;   // in the next one
    double spins_until;
    Task *current;          // begun, and not ended
    atomic_bool is_stopped; // no further round is run
} Group;

// The most bytes of header and data that fit in a frame.
size_t frame_capacity(int size);

// Whether running it stays within the frames and the streams.
bool is_valid(const Step *step, int size, int own);

// Go on with the task until it ends, or until about the deadline. Returns its new state, for the caller to store.
State advance(Group *group, Task *task, double deadline);

// Whether this member is waiting for that one's post.
bool is_awaited(const Group *group, int member);

// All that the peer has sent in the latest round.
Header received_from(const Group *group, int peer);
