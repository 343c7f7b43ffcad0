/* A runner's frames on standard input and output. netkiln/remote/protocol.py describes them. */
#ifndef NETKILN_WIRE_H
#define NETKILN_WIRE_H

#include <stddef.h>
#include <stdint.h>

enum { WIRE_VERSION = 1, WIRE_MAX_DATA = 1 << 20 };

typedef enum {
    WIRE_ERROR,
    WIRE_DATA,
    WIRE_DONE,
    WIRE_NEED,
    WIRE_BUSY,
    WIRE_SETUP,
    WIRE_WEIGHTS,
    WIRE_TENSOR,
    WIRE_RUN,
    WIRE_TIME,
    WIRE_FAILED,
    WIRE_ALLOCATE = 15,
    WIRE_FREE,
    WIRE_COPY,
} wire_kind;

/* Waits for a frame. The process ends when the input does. */
wire_kind wire_next(void);

/* These take the frame's payload apart, and fail unless it has just what is taken. */
int64_t wire_number(void);
void wire_bytes(void *bytes, size_t count);
void wire_end(void);

/* Any thread may send. */
void wire_send(wire_kind kind, const int64_t *numbers, size_t count);

/* DATA frames, to or from elements of `element_bytes` in this CPU's order. */
void wire_receive_data(void *data, size_t bytes, size_t element_bytes);
void wire_send_data(const void *data, size_t bytes, size_t element_bytes);

/* Tells the client, and ends the process. */
_Noreturn void wire_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
