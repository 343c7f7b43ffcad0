#define _POSIX_C_SOURCE 200809L
#include "session.h"

#include <stdlib.h>
#include <string.h>

enum { SPAN = 2, MOST_MADE = 5 }; /* the columns before a row's pages; the table and the implied inputs */

typedef struct {
    void *data; /* NULL until it has a value */
    netkiln_word capacity, shape[NETKILN_MAX_RANK];
} tensor;

struct netkiln_session {
    const netkiln_state *state;
    size_t length, page_count;
    bool is_half_written;
    void **pages;
    tensor tensors[];
};

/* One call, and the inputs that were made for it. */
typedef struct {
    netkiln_context *context;
    const netkiln_state *state;
    netkiln_session *const *sessions;
    const size_t *counts;
    size_t number, made_count;
    struct {
        size_t input;
        void *data;
    } made[MOST_MADE];
} step;

static bool out_of_memory(char *message) { return netkiln_fail(message, "out of memory"); }

static void *zeros(uint64_t bytes) {
    void *memory;
    if (bytes > INTPTR_MAX || posix_memalign(&memory, NETKILN_ALIGNMENT, bytes ? (size_t)bytes : 1)) return NULL;
    return memset(memory, 0, (size_t)bytes);
}

static uint64_t bytes_of(const netkiln_tensor *type, const netkiln_word *shape) {
    uint64_t bytes = type->element_bytes;
    for (size_t axis = 0; axis < type->rank; axis++)
        if (__builtin_mul_overflow(bytes, (uint64_t)shape[axis], &bytes)) return UINT64_MAX;
    return bytes;
}

static size_t pages_for(size_t positions) { return (positions + NETKILN_PAGE_POSITIONS - 1) / NETKILN_PAGE_POSITIONS; }

static bool reserve_pages(netkiln_session *session, size_t positions) {
    size_t count = pages_for(positions);
    if (count <= session->page_count) return true;
    void **pages = realloc(session->pages, count * sizeof *pages);
    if (!pages) return false;
    for (session->pages = pages; session->page_count < count; session->page_count++)
        if (!(pages[session->page_count] = zeros(session->state->page_bytes))) return false;
    return true;
}

netkiln_session *netkiln_session_open(const netkiln_state *state, char *message) {
    netkiln_session *session = calloc(1, sizeof *session + state->tensor_count * sizeof(tensor));
    if (session) session->state = state;
    else out_of_memory(message);
    return session;
}

void netkiln_session_reset(netkiln_session *session) {
    const netkiln_state *state = session->state;
    for (size_t each = 0; each < session->page_count; each++) free(session->pages[each]);
    for (size_t each = 0; each < state->tensor_count; each++) free(session->tensors[each].data);
    free(session->pages);
    memset(session, 0, sizeof *session + state->tensor_count * sizeof(tensor));
    session->state = state;
}

void netkiln_session_close(netkiln_session *session) {
    if (session) netkiln_session_reset(session);
    free(session);
}

size_t netkiln_session_length(const netkiln_session *session) { return session->length; }

static bool is_whole(const netkiln_session *session, char *message) {
    return !session->is_half_written ||
           netkiln_fail(message, "an earlier run failed while it was changing the session in place. Reset it.");
}

static bool copy_contents(netkiln_session *copy, const netkiln_session *session) {
    const netkiln_state *state = session->state;
    copy->length = session->length;
    if (state->page_bytes && !reserve_pages(copy, copy->length)) return false;
    for (size_t each = 0; each < copy->page_count; each++)
        memcpy(copy->pages[each], session->pages[each], (size_t)state->page_bytes);
    for (size_t each = 0; each < state->tensor_count; each++) {
        tensor own = session->tensors[each];
        if (!own.data) continue;
        own.capacity = (netkiln_word)bytes_of(&state->whole->inputs[state->tensors[each].input], own.shape);
        if (!(own.data = zeros((uint64_t)own.capacity))) return false;
        memcpy(own.data, session->tensors[each].data, (size_t)own.capacity);
        copy->tensors[each] = own;
    }
    return true;
}

netkiln_session *netkiln_session_copy(const netkiln_session *session, char *message) {
    netkiln_session *copy = is_whole(session, message) ? netkiln_session_open(session->state, message) : NULL;
    if (!copy || copy_contents(copy, session)) return copy;
    netkiln_session_close(copy);
    out_of_memory(message);
    return NULL;
}

bool netkiln_session_truncate(netkiln_session *session, size_t length, char *message) {
    const netkiln_state *state = session->state;
    if (length > session->length)
        return netkiln_fail(message, "a session of length %zu cannot be cut back to %zu", session->length, length);
    for (const netkiln_state_tensor *each = state->tensors; each < state->tensors + state->tensor_count; each++)
        if (!each->appends)
            return netkiln_fail(message, "'%s' is replaced at each run, so the session can be reset but not cut back",
                                state->whole->inputs[each->input].name);
    for (size_t each = 0; each < state->tensor_count; each++) session->tensors[each].shape[0] = (netkiln_word)length;
    session->length = length;
    return true;
}

static size_t size_of(const step *call, int input, size_t axis) {
    const netkiln_word *shape = netkiln_input_shape(call->context, (size_t)input);
    return shape ? (size_t)shape[axis] : 0;
}

static size_t count_of(const step *call, size_t session) {
    return call->counts ? call->counts[session] : size_of(call, call->state->sequence, 1);
}

/* Zeros of (rows, columns), or of as many of those as its rank takes from the end. */
static void *make_input(step *call, int input, size_t rows, size_t columns) {
    const netkiln_tensor *type = &call->state->whole->inputs[input];
    netkiln_word shape[NETKILN_MAX_RANK];
    for (size_t axis = 0; axis < type->rank; axis++)
        shape[type->rank - 1 - axis] = (netkiln_word)(axis == 0 ? columns : axis == 1 ? rows : 1);
    void *data = zeros(bytes_of(type, shape));
    if (!data) return NULL;
    call->made[call->made_count].input = (size_t)input;
    call->made[call->made_count++].data = data;
    netkiln_set_input(call->context, (size_t)input, data, shape, type->rank);
    return data;
}

static void store(const netkiln_tensor *type, void *data, size_t place, size_t number) {
    if (type->kind == 'f' && type->element_bytes == 4) ((float *)data)[place] = (float)number;
    else if (type->element_bytes == 8) ((int64_t *)data)[place] = (int64_t)number;
    else if (type->element_bytes == 4) ((int32_t *)data)[place] = (int32_t)number;
    else ((uint8_t *)data)[place] = (uint8_t)number;
}

static bool imply_input(step *call, int input) {
    const netkiln_state *state = call->state;
    if (input == NETKILN_NONE || netkiln_input_shape(call->context, (size_t)input)) return true;
    const netkiln_tensor *type = &state->whole->inputs[input];
    size_t longest = 0, count = size_of(call, state->tokens, 1);
    for (size_t each = 0; each < call->number; each++)
        if (call->sessions[each]->length > longest) longest = call->sessions[each]->length;
    bool is_mask = input == state->attention_mask, is_flag = input == state->use_cache_branch;
    size_t rows = is_flag || type->rank < 2 ? 1 : size_of(call, state->tokens, 0);
    size_t columns = is_flag ? 1 : is_mask ? longest + count : count;
    void *data = make_input(call, input, rows, columns);
    for (size_t row = 0; data && row < rows; row++) {
        size_t length = call->sessions[row % call->number]->length;
        for (size_t column = 0; column < columns; column++)
            store(type, data, row * columns + column,
                  is_flag ? length > 0 : is_mask ? column < length + count : length + column);
    }
    return data != NULL;
}

static bool check_sessions(const step *call, char *message) {
    const netkiln_state *state = call->state;
    if (call->number > 1 && state->tensor_count) return netkiln_fail(message, "this model steps one session at a time");
    if (!state->page_bytes) return is_whole(call->sessions[0], message);
    size_t total = 0, rows = state->is_ragged ? 1 : call->number, columns = size_of(call, state->sequence, 1);
    for (size_t each = 0; each < call->number; each++) {
        size_t length = call->sessions[each]->length, count = count_of(call, each);
        for (size_t other = 0; other < each; other++)
            if (call->sessions[other] == call->sessions[each]) return netkiln_fail(message, "a session is given twice");
        if (!count || count > columns || (count != columns && !state->is_ragged))
            return netkiln_fail(message, "a session cannot take %zu of these %zu tokens", count, columns);
        if (state->context && length + count > state->context)
            return netkiln_fail(message, "%zu tokens do not fit the model's context of %llu", length + count,
                                (unsigned long long)state->context);
        total += count;
    }
    if (size_of(call, state->sequence, 0) != rows || total != rows * columns)
        return netkiln_fail(message, "the sessions take %zu tokens in a batch of %zu, but the input is %zu by %zu",
                            total, rows, size_of(call, state->sequence, 0), columns);
    return is_whole(call->sessions[0], message);
}

static bool list_pages(step *call) {
    size_t width = 0, first = 0;
    for (size_t each = 0; each < call->number; each++) {
        size_t positions = call->sessions[each]->length + count_of(call, each);
        if (!reserve_pages(call->sessions[each], positions)) return false;
        if (SPAN + pages_for(positions) > width) width = SPAN + pages_for(positions);
    }
    int64_t *row = make_input(call, call->state->table, call->number, width);
    if (!row) return false;
    for (size_t each = 0; each < call->number; first += count_of(call, each++), row += width) {
        const netkiln_session *session = call->sessions[each];
        row[0] = (int64_t)first;
        row[1] = (int64_t)session->length;
        for (size_t page = 0; page < session->page_count && SPAN + page < width; page++)
            row[SPAN + page] = (int64_t)(uintptr_t)session->pages[page];
    }
    return true;
}

static bool give_tensor(const step *call, const netkiln_state_tensor *about, tensor *own) {
    const netkiln_tensor *type = &call->state->whole->inputs[about->input];
    netkiln_leave_out_input(call->context, about->input);
    if (!own->data && type->optional) return true;
    if (!own->data) {
        for (size_t axis = 0; axis < type->rank; axis++) {
            netkiln_first_size size = about->first_shape[axis];
            size_t number = (size_t)size.axis_or_size;
            own->shape[axis] = (netkiln_word)(size.input == NETKILN_NONE ? number : size_of(call, size.input, number));
        }
        if (!(own->data = zeros(bytes_of(type, own->shape)))) return false;
        own->capacity = (netkiln_word)bytes_of(type, own->shape);
    }
    netkiln_set_input(call->context, about->input, own->data, own->shape, type->rank);
    if (about->in_place) netkiln_lend_output(call->context, about->output, own->data, own->capacity);
    return true;
}

static void keep_tensor(const step *call, const netkiln_state_tensor *about, tensor *own) {
    const netkiln_tensor *type = &call->state->whole->outputs[about->output];
    const netkiln_word *shape = netkiln_output_shape(call->context, about->output);
    if (!bytes_of(type, shape) && call->state->use_cache_branch != NETKILN_NONE) return; /* that branch keeps it */
    memcpy(own->shape, shape, type->rank * sizeof *shape);
    netkiln_exchange_output(call->context, about->output, &own->data, &own->capacity);
}

static void advance(const step *call) {
    const netkiln_state *state = call->state;
    netkiln_session *session = call->sessions[0];
    for (size_t each = state->tensor_count; each--;) {
        const netkiln_state_tensor *about = &state->tensors[each];
        keep_tensor(call, about, &session->tensors[each]);
        if (!state->page_bytes && about->growing_axis != NETKILN_NONE)
            session->length = (size_t)session->tensors[each].shape[about->growing_axis];
    }
    for (size_t each = 0; state->page_bytes && each < call->number; each++)
        call->sessions[each]->length += count_of(call, each);
}

static bool prepare(step *call) {
    const netkiln_state *state = call->state;
    const int implied[] = {state->attention_mask, state->position_ids, state->cache_position, state->use_cache_branch};
    for (size_t each = 0; each < sizeof implied / sizeof *implied; each++)
        if (!imply_input(call, implied[each])) return false;
    for (size_t each = 0; each < state->tensor_count; each++)
        if (!give_tensor(call, &state->tensors[each], &call->sessions[0]->tensors[each])) return false;
    return !state->page_bytes || list_pages(call);
}

bool netkiln_step(netkiln_instance *instance, netkiln_session *const *sessions, const size_t *counts, size_t number,
                  char *message) {
    for (size_t each = 0; each < number; each++)
        if (!sessions[each]) number = 0;
    if (!number) return netkiln_fail(message, "a session is missing");
    step call = {instance->context, sessions[0]->state, sessions, counts, number, 0, {{0}}};
    if (!check_sessions(&call, message)) return false;
    bool is_new = call.state->tensor_count && !sessions[0]->tensors[0].data;
    bool is_ready = prepare(&call) || out_of_memory(message), succeeded = is_ready && netkiln_infer(instance, message);
    netkiln_word check = is_ready ? netkiln_failed_check(call.context) - 1 : NETKILN_NONE;
    if (succeeded) advance(&call);
    else if (is_new) netkiln_session_reset(sessions[0]); /* its first sizes came from inputs that were wrong */
    else sessions[0]->is_half_written = check >= call.state->first_late_check && check < call.state->end_of_late_checks;
    netkiln_end_loans(call.context);
    for (size_t each = 0; each < call.made_count; each++) {
        netkiln_leave_out_input(call.context, call.made[each].input);
        free(call.made[each].data);
    }
    return succeeded;
}

bool netkiln_infer_afresh(netkiln_instance *instance, const netkiln_state *state, char *message) {
    bool has_rows = state->page_bytes && !state->is_ragged;
    const netkiln_word *shape = has_rows ? netkiln_input_shape(instance->context, (size_t)state->sequence) : NULL;
    size_t number = shape && shape[0] > 1 ? (size_t)shape[0] : 1, opened = 0;
    netkiln_session **sessions = calloc(number, sizeof *sessions);
    while (sessions && opened < number && (sessions[opened] = netkiln_session_open(state, message))) opened++;
    bool succeeded = opened == number && netkiln_step(instance, sessions, NULL, number, message);
    if (!sessions) out_of_memory(message);
    while (opened) netkiln_session_close(sessions[--opened]);
    free(sessions);
    return succeeded;
}
