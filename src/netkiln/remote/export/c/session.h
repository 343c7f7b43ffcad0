/* Sessions, for the libraries of models with state. netkiln/runtime/session.py is its twin. */
#ifndef NETKILN_SESSION_H
#define NETKILN_SESSION_H

#include "library.h"

enum { NETKILN_PAGE_POSITIONS = 64, NETKILN_NONE = -1 };

/* A size of a tensor's first value: that of an input's axis, or if `input` is NETKILN_NONE, the number itself. */
typedef struct {
    int input;
    int64_t axis_or_size;
} netkiln_first_size;

typedef struct {
    size_t input, output;
    int growing_axis; /* as it is stored, or NETKILN_NONE */
    bool appends, in_place;
    const netkiln_first_size *first_shape;
} netkiln_state_tensor;

/* Inputs and outputs are numbered as in `whole`, and an input that the model lacks is NETKILN_NONE. */
typedef struct {
    const netkiln_model *whole;
    const size_t *shown_inputs, *shown_outputs; /* those that a user sees */
    size_t tensor_count;
    const netkiln_state_tensor *tensors;
    netkiln_word first_late_check, end_of_late_checks;
    uint64_t page_bytes, context;
    bool is_ragged;
    int sequence, table, tokens, attention_mask, position_ids, cache_position, use_cache_branch;
} netkiln_state;

typedef struct netkiln_session netkiln_session;

netkiln_session *netkiln_session_open(const netkiln_state *state, char *message);
netkiln_session *netkiln_session_copy(const netkiln_session *session, char *message);
size_t netkiln_session_length(const netkiln_session *session);
bool netkiln_session_truncate(netkiln_session *session, size_t length, char *message);
void netkiln_session_reset(netkiln_session *session);
void netkiln_session_close(netkiln_session *session);

/* Runs on the inputs that were given. `counts` has each session's tokens, or is NULL if each has a row of the batch. */
bool netkiln_step(netkiln_instance *instance, netkiln_session *const *sessions, const size_t *counts, size_t number,
                  char *message);

/* The same in new sessions, which it then closes. */
bool netkiln_infer_afresh(netkiln_instance *instance, const netkiln_state *state, char *message);

#endif
