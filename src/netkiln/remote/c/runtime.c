#define _GNU_SOURCE
#include "runtime.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

netkiln_word netkiln_pool_size(void);
void netkiln_parallel(void);

typedef struct {
    void *data;
    netkiln_word capacity;
    netkiln_word *shape;
} buffer;

struct netkiln_context {
    /* The words that compiled code reads, in the order of abi.Context. */
    const void *weights;
    buffer *buffers;
    netkiln_word (*reserve)(netkiln_context *, netkiln_word, netkiln_word, netkiln_word);
    netkiln_word threads;
    void *pool;
    void (*parallel)(void);
    netkiln_word failed;
    int64_t *details;
    uint64_t *random;
    int64_t *timers;
    int64_t (*clock)(void);
    netkiln_word (*poll)(netkiln_context *);

    netkiln_entry_function *entry;
    size_t inputs, buffer_count;
    char *is_lent; /* for each buffer */
    int64_t details_storage[2];
    uint64_t random_storage[2];
    netkiln_word shapes[][NETKILN_MAX_RANK]; /* of the inputs, then of the outputs */
};

static void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, NETKILN_ALIGNMENT, bytes ? bytes : 1) ? NULL : memory;
}

/* The process's one thread pool. Its workers never end, so it is never freed. */
static void *pool;

/* A forked child has none of the workers. */
static void empty_pool(void) { memset(pool, 0, (size_t)netkiln_pool_size()); }

static void make_pool(void) {
    pool = allocate((size_t)netkiln_pool_size());
    if (!pool) return;
    empty_pool();
    pthread_atfork(NULL, NULL, empty_pool);
}

static int usable_cpus(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
}

/* The system would grant more than it has, and kill the process when the pages are touched. */
static int fits_in_memory(const netkiln_context *context, uint64_t more) {
    long pages = sysconf(_SC_PHYS_PAGES);
    for (size_t each = context->inputs; each < context->buffer_count; each++)
        more += (uint64_t)context->buffers[each].capacity;
    return pages <= 0 || more / (uint64_t)sysconf(_SC_PAGESIZE) < (uint64_t)pages;
}

static void release(netkiln_context *context, size_t position) {
    buffer *owned = &context->buffers[position];
    if (!context->is_lent[position]) free(owned->data);
    context->is_lent[position] = 0;
    owned->data = NULL;
    owned->capacity = 0;
}

static netkiln_word reserve(netkiln_context *context, netkiln_word position, netkiln_word bytes, netkiln_word keep) {
    buffer *growing = &context->buffers[position];
    /* It is growing in a loop or in a session, and doubling makes the copies take linear time. */
    int will_grow = keep || context->is_lent[position];
    if (!keep) release(context, (size_t)position);
    if (will_grow && bytes <= INTPTR_MAX / 2 && fits_in_memory(context, 2 * (uint64_t)bytes)) bytes *= 2;
    void *memory = fits_in_memory(context, (uint64_t)bytes) ? allocate((size_t)bytes) : NULL;
    if (!memory) return 1;
    if (keep && growing->data) memcpy(memory, growing->data, (size_t)keep);
    release(context, (size_t)position);
    growing->data = memory;
    growing->capacity = bytes;
    return 0;
}

static void release_all(netkiln_context *context) {
    for (size_t each = context->inputs; each < context->buffer_count; each++) release(context, each);
}

netkiln_context *netkiln_create(netkiln_entry_function *entry, const void *weights, size_t inputs, size_t outputs,
                                size_t buffers, int threads) {
    netkiln_context *context = calloc(1, sizeof *context + (inputs + outputs) * sizeof context->shapes[0]);
    if (!context || !(context->buffers = calloc(buffers, sizeof(buffer) + 1))) {
        free(context);
        return NULL;
    }
    context->is_lent = (char *)(context->buffers + buffers);
    context->entry = entry;
    context->weights = weights;
    context->inputs = inputs;
    context->buffer_count = buffers;
    context->reserve = reserve;
    context->parallel = netkiln_parallel;
    context->clock = netkiln_clock;
    context->details = context->details_storage;
    context->random = context->random_storage;
    for (size_t each = inputs; each < inputs + outputs; each++) context->buffers[each].shape = context->shapes[each];
    netkiln_set_threads(context, threads);
    netkiln_set_seed(context, (uint64_t)netkiln_clock() ^ (uint64_t)(uintptr_t)context << 32);
    return context;
}

void netkiln_free(netkiln_context *context) {
    if (!context) return;
    release_all(context);
    free(context->buffers);
    free(context);
}

void netkiln_set_threads(netkiln_context *context, int threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (threads < 1) threads = usable_cpus();
    if (threads > 1) {
        pthread_once(&once, make_pool);
        context->pool = pool;
    }
    context->threads = !context->pool ? 1 : threads < NETKILN_MAX_THREADS ? threads : NETKILN_MAX_THREADS;
}

void netkiln_set_seed(netkiln_context *context, uint64_t seed) {
    context->random[0] = seed;
    context->random[1] = 0;
}

void netkiln_set_timers(netkiln_context *context, int64_t *timers) { context->timers = timers; }

void netkiln_set_input(netkiln_context *context, size_t input, const void *data, const netkiln_word *shape,
                       size_t rank) {
    for (size_t axis = 0; axis < rank; axis++) context->shapes[input][axis] = shape[axis];
    context->buffers[input].data = (void *)data;
    context->buffers[input].shape = context->shapes[input];
}

void netkiln_leave_out_input(netkiln_context *context, size_t input) { context->buffers[input].shape = NULL; }

const netkiln_word *netkiln_input_shape(const netkiln_context *context, size_t input) {
    return context->buffers[input].shape;
}

void netkiln_lend_output(netkiln_context *context, size_t output, void *data, netkiln_word capacity) {
    size_t position = context->inputs + output;
    release(context, position);
    context->buffers[position].data = data;
    context->buffers[position].capacity = capacity;
    context->is_lent[position] = 1;
}

void netkiln_end_loans(netkiln_context *context) {
    for (size_t each = context->inputs; each < context->buffer_count; each++)
        if (context->is_lent[each]) release(context, each);
}

void netkiln_exchange_output(netkiln_context *context, size_t output, void **data, netkiln_word *capacity) {
    buffer *held = &context->buffers[context->inputs + output], given = {*data, *capacity, held->shape};
    *data = held->data;
    *capacity = held->capacity;
    *held = given;
}

netkiln_word netkiln_run(netkiln_context *context) {
    if (!context->entry(context)) return 0;
    release_all(context); /* the call may have failed because it took all the memory */
    return context->failed;
}

netkiln_word netkiln_failed_check(const netkiln_context *context) { return context->failed; }

const int64_t *netkiln_failure_details(const netkiln_context *context) { return context->details; }

void *netkiln_output_data(const netkiln_context *context, size_t output) {
    return context->buffers[context->inputs + output].data;
}

const netkiln_word *netkiln_output_shape(const netkiln_context *context, size_t output) {
    return context->shapes[context->inputs + output];
}
