/* Calls a compiled model: the C side of the calling convention in netkiln/formats/abi.py. */
#ifndef NETKILN_RUNTIME_H
#define NETKILN_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

enum { NETKILN_ALIGNMENT = 64, NETKILN_MAX_RANK = 16, NETKILN_MAX_THREADS = 256 };

typedef intptr_t netkiln_word;

/* Serves one call at a time, and keeps its memory for the next. Calls that run at once each need their own. */
typedef struct netkiln_context netkiln_context;

typedef netkiln_word netkiln_entry_function(netkiln_context *context);

/* In the model's object file. */
netkiln_entry_function netkiln_entry;

/* In the thread pool's object file. A monotonic time in nanoseconds. */
int64_t netkiln_clock(void);

/* `inputs`, `outputs` and `buffers` are the manifest's counts. The weights stay the caller's, and start at a multiple
 * of NETKILN_ALIGNMENT. Returns NULL if memory runs out. */
netkiln_context *netkiln_create(netkiln_entry_function *entry, const void *weights, size_t inputs, size_t outputs,
                                size_t buffers, int threads);
void netkiln_free(netkiln_context *context);

/* Below 1 means one for each CPU that the process may use. */
void netkiln_set_threads(netkiln_context *context, int threads);

/* Random operators draw from a seed that differs for each context, unless this sets it. */
void netkiln_set_seed(netkiln_context *context, uint64_t seed);

/* Calls add each kernel's nanoseconds and operations to its pair in `timers`. NULL turns that off. */
void netkiln_set_timers(netkiln_context *context, int64_t *timers);

/* The shape is copied and the data is not. `rank` must be the manifest's. An input is left out until it is set. */
void netkiln_set_input(netkiln_context *context, size_t input, const void *data, const netkiln_word *shape,
                       size_t rank);
void netkiln_leave_out_input(netkiln_context *context, size_t input);

/* NULL if the input is left out. */
const netkiln_word *netkiln_input_shape(const netkiln_context *context, size_t input);

/* Offers an output the memory of the input that it feeds, which the context never frees. */
void netkiln_lend_output(netkiln_context *context, size_t output, void *data, netkiln_word capacity);
void netkiln_end_loans(netkiln_context *context);

/* Takes an output's memory, and gives the context this in its place. Both are from posix_memalign, or NULL. */
void netkiln_exchange_output(netkiln_context *context, size_t output, void **data, netkiln_word *capacity);

/* Returns 0, or else 1 + the position of the failed check in the manifest. */
netkiln_word netkiln_run(netkiln_context *context);

/* What the last run returned. */
netkiln_word netkiln_failed_check(const netkiln_context *context);

/* The two numbers that stand for {0} and {1} in the failed check's message. */
const int64_t *netkiln_failure_details(const netkiln_context *context);

/* Valid from a run that succeeded until the next run. */
void *netkiln_output_data(const netkiln_context *context, size_t output);
const netkiln_word *netkiln_output_shape(const netkiln_context *context, size_t output);

#endif
