// The compiled code's protocol without Python: threads stand for the members, and every byte is checked.
// It runs under the sanitizers and for other CPUs, where torch cannot. Usage: protocol TURNS [garbage]
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "link.h"
#include "runner.h"

enum { MOST_MEMBERS = 5, MOST_COUNT = 20000, IN_FLIGHT = 3 };

static int turns, members;
static bool has_garbage; // then the results are meaningless, and only the sanitizer's verdict counts
static char *memory;
static atomic_bool is_over;

static uint32_t hash(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t h = (a * 0x9e3779b1u ^ b) * 0x85ebca6bu + c;
    h = (h ^ h >> 15) * 0xc2b2ae35u;
    return h ^ h >> 13;
}

// Small enough for any order of addition to be exact.
static float element(int turn, int sender, int receiver, size_t index) {
    return (float)(hash((uint32_t)turn, (uint32_t)(sender * 8 + receiver), (uint32_t)index) % 1000);
}

// One member's side of a random collective. Each buffer is an allocation of its own, so that an overrun shows.
typedef struct {
    int turn, own;
    size_t count;
    Step step;
    Task task;
    Route routes[MOST_MEMBERS];
    Span spans[2 * MOST_MEMBERS][2];
    char *operands[2 * MOST_MEMBERS];
} Call;

static Stream in_two_spans(Call *call, size_t operand) {
    size_t length = call->count * sizeof(float), cut = length / 3 / sizeof(float) * sizeof(float);
    call->operands[operand] = calloc(length + !length, 1);
    call->spans[operand][0] = (Span){operand, 0, cut};
    call->spans[operand][1] = (Span){operand, cut, length};
    return (Stream){call->spans[operand], 2, length};
}

static void prepare(Call *call, int turn, int own, const char *header) {
    uint32_t choice = hash((uint32_t)turn, 0, 0);
    Kind kind = choice % 4;
    *call = (Call){.turn = turn, .own = own, .count = hash(choice, 1, 0) % (choice & 4 ? MOST_COUNT : 40)};
    call->step = (Step){kind, !reduces(kind) && choice & 8, choice & 16 ? 1024 : 65536, .routes = call->routes};
    assert(find_reduction("float32_sum", false, false, &call->step.reduction));
    for (int member = 0; member < members; member++) {
        Route *route = &call->routes[member];
        route->position = members - 1 - member;
        route->header = route->expected = (Header){header, strlen(header)};
        if (kind != ALL_REDUCE || member == own)
            route->send = in_two_spans(call, (size_t)member);
        if (!reduces(kind) || member == own)
            route->receive = in_two_spans(call, (size_t)(MOST_MEMBERS + member));
        int receiver = kind == ALL_REDUCE || call->step.is_shared ? 0 : member;
        for (size_t i = 0; route->send.length && i < call->count; i++)
            ((float *)call->operands[member])[i] = element(turn, own, receiver, i);
    }
    assert(is_valid(&call->step, members, own));
    call->task = (Task){.steps = &call->step, .step_count = 1, .operands = call->operands};
}

static void check(const Call *call) {
    int receiver = call->step.kind == ALL_REDUCE || call->step.is_shared ? 0 : call->own;
    for (size_t i = 0; i < call->count; i++) {
        float sum = 0;
        for (int member = 0; member < members; member++) {
            float sent = element(call->turn, member, receiver, i);
            assert(reduces(call->step.kind) || ((float *)call->operands[MOST_MEMBERS + member])[i] == sent);
            sum += sent;
        }
        assert(!reduces(call->step.kind) || ((float *)call->operands[MOST_MEMBERS + call->own])[i] == sum);
    }
}

static void release(Call *call) {
    for (int i = 0; i < 2 * MOST_MEMBERS; i++)
        free(call->operands[i]);
}

// With short deadlines, so that tasks are resumed at every point.
static State finish(Runner *runner, Task *task) {
    State state;
    int tries = 0;
    do
        state = run_task(runner, task, monotonic() + (tries % 4 ? 1e-3 : 0));
    while (++tries < (has_garbage ? 8 : 100000) && state <= LAUNCHED);
    return state;
}

static void consume_round(Runner *runner, int own) {
    Route routes[MOST_MEMBERS] = {0};
    Task task = {.steps = &(Step){EXCHANGE, .routes = routes}, .step_count = 1};
    assert(finish(runner, &task) == DONE || has_garbage);
    for (int peer = 0; peer < members; peer++) {
        Header got = peer == own ? (Header){"other", 5} : received_from(runner->group, peer);
        assert(has_garbage ? got.length <= frame_capacity(members)
                           : !memcmp(got.bytes, peer ? "usual" : "other", 5) || peer == own);
    }
}

static void *run_member(void *argument) {
    int own = (int)(intptr_t)argument;
    Group group = {.memory = memory, .size = members, .own = own, .rows = (const char *[MOST_MEMBERS]){0}};
    Runner runner;
    init_runner(&runner, &group);
    for (int first = 0; first < turns; first += IN_FLIGHT) {
        Call calls[IN_FLIGHT];
        int differing = (int)(hash((uint32_t)first, 2, 0) % (4 * IN_FLIGHT));
        bool launches = !has_garbage && hash((uint32_t)first, 3, (uint32_t)own) % 2;
        for (int i = 0; i < IN_FLIGHT; i++) {
            prepare(&calls[i], first + i, own, has_garbage ? "" : i == differing && own == 0 ? "other" : "usual");
            if (launches)
                launch(&runner, &calls[i].task, i ? &calls[i - 1].task : NULL);
        }
        for (int i = 0; i < IN_FLIGHT; i++) {
            State state = finish(&runner, &calls[i].task);
            assert(has_garbage || state == (i == differing ? DEVIATED : DONE));
            if (has_garbage || state == DEVIATED) {
                group.current = NULL; // with garbage, as if the task had ended
                consume_round(&runner, own);
                group.current = NULL;
            } else
                check(&calls[i]);
            release(&calls[i]);
        }
    }
    if (own == 0 && !has_garbage) { // a task that no peer answers ends with the stop
        Call call;
        prepare(&call, turns, own, "usual");
        assert(launch(&runner, &call.task, NULL) && run_task(&runner, &call.task, 0) == LAUNCHED);
        stop_runner(&runner);
        assert(run_task(&runner, &call.task, 0) == STOPPED);
        release(&call);
    }
    stop_runner(&runner);
    return NULL;
}

// The ends take turns to send. Some messages are longer than the pipe.
static void *run_end(void *argument) {
    int own = (int)(intptr_t)argument;
    double patience = has_garbage ? 1e-3 : 100;
    Link link;
    open_link(&link, memory, own);
    for (int turn = 0; turn < turns; turn++) {
        size_t length = hash((uint32_t)turn, 4, 0) % (turn % 50 == 49 ? 2 * DATA_BYTES : 100000) + 1;
        Message message = {(uint16_t)turn, "a header", calloc(length, 1), 8, length};
        bool is_whole = length < DATA_BYTES / 2, is_done;
        if (turn % 2 == own) {
            for (size_t i = 0; i < length; i++)
                message.data[i] = (char)(i + (size_t)turn);
            is_done = is_whole ? try_to_send(&link, &message, monotonic() + patience)
                               : transfer(&link.data_out, message.data, length, monotonic() + patience) == length;
        } else {
            if (is_whole)
                transfer(&link.requests_out, (char *)&message.tag, sizeof message.tag, 0);
            is_done = is_whole ? try_to_receive(&link, &message, monotonic() + patience)
                               : transfer(&link.data_in, message.data, length, monotonic() + patience) == length;
            for (size_t i = 0; i < length && !has_garbage; i++)
                assert(message.data[i] == (char)(i + (size_t)turn));
        }
        assert(is_done || has_garbage);
        free(message.data);
    }
    return NULL;
}

// Writes at random to the lengths, counts and flags, which lie at the starts of the frames and of the inboxes.
static void *scribble(void *argument) {
    size_t stride = *(size_t *)argument, places = stride == SLOT_BYTES ? 2 * (size_t)members : 2;
    for (uint32_t i = 0; !atomic_load(&is_over); i++) {
        size_t word = stride == SLOT_BYTES ? 2 + hash(i, 5, 0) % 4 : hash(i, 5, 0) % 4 * CACHE_LINE / 4;
        uint32_t value = hash(i, 6, 0) >> hash(i, 7, 0) % 32;
        ((volatile uint32_t *)(memory + hash(i, 8, 0) % places * stride))[word] = value;
    }
    return NULL;
}

static void run_all(void *(*run)(void *), int count, size_t bytes, size_t stride) {
    pthread_t threads[MOST_MEMBERS], scribbler;
    members = count;
    memory = memset(aligned_alloc(CACHE_LINE, bytes), 0, bytes);
    atomic_store(&is_over, !has_garbage);
    pthread_create(&scribbler, NULL, scribble, &stride);
    for (int i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, run, (void *)(intptr_t)i);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    atomic_store(&is_over, true);
    pthread_join(scribbler, NULL);
    free(memory);
}

// Every float16 and bfloat16 comes back as it was, and ties round to even.
static void check_halves(const char *kernel, uint16_t infinity, uint16_t one, uint16_t half_step) {
    static uint16_t all[1 << 16], out[1 << 16];
    Reduction sum;
    assert(find_reduction(kernel, false, false, &sum));
    for (int i = 0; i < 1 << 16; i++)
        all[i] = (uint16_t)i;
    sum.kernel(&sum, (const char *[]){(char *)all}, 1, (char *)out, 1 << 16);
    for (int i = 0; i < 1 << 16; i++)
        assert((i & 0x7fff) > infinity ? (out[i] & 0x7fff) > infinity : out[i] == i);
    uint16_t left[] = {one, one + 1}, right[] = {half_step, half_step};
    sum.kernel(&sum, (const char *[]){(char *)left, (char *)right}, 2, (char *)out, 2);
    assert(out[0] == one && out[1] == one + 2);
}

int main(int count, char **arguments) {
    turns = atoi(arguments[1]);
    has_garbage = count > 2;
    check_halves("float16_sum", 0x7c00, 0x3c00, 0x1000);
    check_halves("bfloat16_sum", 0x7f80, 0x3f80, 0x3b80);
    for (int size = 2; size <= MOST_MEMBERS; size++)
        run_all(run_member, size, (size_t)size * MEMBER_BYTES, SLOT_BYTES);
    run_all(run_end, 2, 2 * sizeof(Inbox), sizeof(Inbox));
    printf("%d turns with %s\n", turns, vector_width());
}
