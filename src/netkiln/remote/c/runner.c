/* Serves one model on standard input and output. Usage: runner STORE_FOLDER MEGABYTES */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"
#include "store.h"
#include "watchdog.h"
#include "wire.h"

enum { MAX_COUNT = 1 << 24, MAX_CALLS = 1 << 16 };

typedef struct {
    int64_t element_bytes, rank;
} tensor_type;

static size_t buffers, kernels, inputs, outputs;
static int threads;
static tensor_type *types; /* of the inputs, then of the outputs */
static void **input_data;
static netkiln_context *context;

static int64_t number_within(int64_t least, int64_t most) {
    int64_t number = wire_number();
    if (number < least || number > most)
        wire_fail("the board received %lld, where it takes %lld to %lld", (long long)number, (long long)least,
                  (long long)most);
    return number;
}

static size_t product(size_t first, size_t second) {
    if (second && first > INTPTR_MAX / second) wire_fail("a size is too large for the board");
    return first * second;
}

static void *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, NETKILN_ALIGNMENT, bytes ? bytes : 1))
        wire_fail("the board is out of memory: it cannot allocate %zu bytes", bytes);
    return memory;
}

static void expect(wire_kind kind) {
    if (wire_next() != kind) wire_fail("the board received a frame out of turn");
}

static void set_up(void) {
    expect(WIRE_SETUP);
    threads = (int)number_within(0, NETKILN_MAX_THREADS);
    watchdog_start(number_within(1, INT64_MAX));
    buffers = (size_t)number_within(0, MAX_COUNT);
    kernels = (size_t)number_within(0, MAX_COUNT);
    inputs = (size_t)number_within(0, (int64_t)buffers);
    outputs = (size_t)number_within(0, (int64_t)(buffers - inputs));
    wire_end();
    types = allocate((inputs + outputs) * sizeof *types);
    wire_receive_data(types, (inputs + outputs) * sizeof *types, sizeof(int64_t));
    for (tensor_type *type = types; type < types + inputs + outputs; type++) {
        int64_t bytes = type->element_bytes;
        if ((bytes != 1 && bytes != 2 && bytes != 4 && bytes != 8) || type->rank < 0 || type->rank > NETKILN_MAX_RANK)
            wire_fail("the board received a type that no tensor has");
    }
    input_data = memset(allocate(inputs * sizeof *input_data), 0, inputs * sizeof *input_data);
    cpu_set_t allowed;
    if (!threads) threads = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    wire_send(WIRE_DONE, (int64_t[]){threads, 8 * sizeof(netkiln_word)}, 2);
}

static const void *obtain_weights(const char *folder) {
    weights_description description;
    expect(WIRE_WEIGHTS);
    watchdog_note(RUNNER_TRANSFERRING);
    description.bytes = (size_t)number_within(0, INTPTR_MAX);
    description.crc = (uint32_t)number_within(0, UINT32_MAX);
    wire_bytes(description.sha256, sizeof description.sha256);
    wire_end();
    const void *stored = description.bytes ? store_find(&description) : allocate(0);
    if (stored) return stored;
    void *weights = allocate(description.bytes);
    wire_send(WIRE_NEED, NULL, 0);
    wire_receive_data(weights, description.bytes, 1); /* the compiler put them in this CPU's order */
    if (!store_matches(&description, weights)) wire_fail("the weights were damaged on their way to the board");
    if (store_add(&description, weights))
        wire_fail("cannot store the weights in %s: %s. Is the disk full?", folder, strerror(errno));
    return weights;
}

static void receive_input(void) {
    size_t input = (size_t)number_within(0, (int64_t)inputs - 1), rank = (size_t)types[input].rank;
    size_t element_bytes = (size_t)types[input].element_bytes, bytes = element_bytes;
    netkiln_word shape[NETKILN_MAX_RANK];
    int is_given = (int)number_within(0, 1);
    for (size_t axis = 0; is_given && axis < rank; axis++)
        if (!(shape[axis] = (netkiln_word)number_within(0, INTPTR_MAX))) bytes = 0;
    wire_end();
    netkiln_leave_out_input(context, input);
    free(input_data[input]);
    input_data[input] = NULL;
    if (!is_given) return;
    for (size_t axis = 0; axis < rank; axis++) bytes = product(bytes, (size_t)shape[axis]);
    wire_receive_data(input_data[input] = allocate(bytes), bytes, element_bytes);
    netkiln_set_input(context, input, input_data[input], shape, rank);
}

static void send_output(size_t output) {
    const tensor_type *type = &types[inputs + output];
    int64_t numbers[2 + NETKILN_MAX_RANK] = {(int64_t)(inputs + output), 1};
    size_t bytes = (size_t)type->element_bytes;
    for (int64_t axis = 0; axis < type->rank; axis++)
        bytes *= (size_t)(numbers[2 + axis] = netkiln_output_shape(context, output)[axis]);
    wire_send(WIRE_TENSOR, numbers, 2 + (size_t)type->rank);
    wire_send_data(netkiln_output_data(context, output), bytes, (size_t)type->element_bytes);
}

static void send_failure(netkiln_word check) {
    const int64_t *details = netkiln_failure_details(context);
    wire_send(WIRE_FAILED, (int64_t[]){check, details[0], details[1]}, 3);
}

static void run(void) {
    netkiln_set_seed(context, (uint64_t)wire_number());
    wire_end();
    watchdog_note(RUNNER_COMPUTING);
    netkiln_word failed = netkiln_run(context);
    watchdog_note(RUNNER_TRANSFERRING);
    if (failed) send_failure(failed);
    for (size_t output = 0; !failed && output < outputs; output++) send_output(output);
}

static void time_calls(void) {
    size_t calls = (size_t)number_within(1, MAX_CALLS), columns = 1 + 2 * kernels * (size_t)number_within(0, 1);
    wire_end();
    size_t bytes = product(calls, columns * sizeof(int64_t));
    int64_t *rows = memset(allocate(bytes), 0, bytes);
    netkiln_word failed = 0;
    watchdog_note(RUNNER_COMPUTING);
    for (int64_t *row = rows; !failed && row < rows + calls * columns; row += columns) {
        netkiln_set_timers(context, columns > 1 ? row + 1 : NULL);
        int64_t start = netkiln_clock();
        failed = netkiln_run(context);
        row[0] = netkiln_clock() - start;
    }
    watchdog_note(RUNNER_TRANSFERRING);
    netkiln_set_timers(context, NULL);
    if (failed) {
        send_failure(failed);
    } else {
        wire_send(WIRE_DONE, NULL, 0);
        wire_send_data(rows, bytes, sizeof(int64_t));
    }
    free(rows);
}

static void *address(void) { return (void *)(uintptr_t)wire_number(); }

static void allocate_pages(void) {
    int64_t bytes = number_within(1, INT64_MAX);
    wire_end();
    void *pages;
    if (bytes > INTPTR_MAX || posix_memalign(&pages, NETKILN_ALIGNMENT, (size_t)bytes)) pages = NULL;
    if (pages) memset(pages, 0, (size_t)bytes);
    wire_send(WIRE_DONE, (int64_t[]){(int64_t)(uintptr_t)pages}, 1);
}

static void free_pages(void) {
    free(address());
    wire_end();
}

static void copy_page(void) {
    void *destination = address(), *source = address();
    memcpy(destination, source, (size_t)number_within(0, INTPTR_MAX));
    wire_end();
    wire_send(WIRE_DONE, NULL, 0);
}

int main(int count, char **arguments) {
    /* A lost client or a file's size limit must not end the process while it has a draft in the store. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (count != 3) wire_fail("this program is for netkiln to start");
    if (store_open(arguments[1], (uint64_t)strtoull(arguments[2], NULL, 10) << 20))
        wire_fail("cannot open %s: %s", arguments[1], strerror(errno));
    set_up();
    context = netkiln_create(netkiln_entry, obtain_weights(arguments[1]), inputs, outputs, buffers, threads);
    if (!context) wire_fail("the board is out of memory");
    store_make_room(0);
    wire_send(WIRE_DONE, NULL, 0);
    for (;;) {
        watchdog_note(RUNNER_IDLE);
        wire_kind request = wire_next();
        watchdog_note(RUNNER_TRANSFERRING);
        if (request == WIRE_TENSOR) receive_input();
        else if (request == WIRE_RUN) run();
        else if (request == WIRE_TIME) time_calls();
        else if (request == WIRE_ALLOCATE) allocate_pages();
        else if (request == WIRE_FREE) free_pages();
        else if (request == WIRE_COPY) copy_page();
        else wire_fail("the board received a frame out of turn");
    }
}
