/* The exported program: runs the model that the macro MODEL names on .npy files. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "npy.h"

extern const netkiln_model MODEL;

/* A model with state has more inputs and outputs than MODEL shows, and starts afresh at each run. */
#ifdef STATE
#include "session.h"
extern const netkiln_state STATE;
#define WHOLE_MODEL STATE.whole
#define INPUT(shown) STATE.shown_inputs[shown]
#define OUTPUT(shown) STATE.shown_outputs[shown]
#define INFER(instance, message) netkiln_infer_afresh(instance, &STATE, message)
#else
#define WHOLE_MODEL &MODEL
#define INPUT(shown) shown
#define OUTPUT(shown) shown
#define INFER netkiln_infer
#endif

typedef struct {
    const char *weights, *folder;
    int threads, repeats;
    const char **input_paths;
} options;

__attribute__((format(printf, 1, 2))) static _Noreturn void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

static void explain_illegal_instruction(int number) {
    (void)number;
    const char *parts[] = {"error: this CPU lacks instructions of the target ", MODEL.target, "\n"};
    for (int each = 0; each < 3 && write(STDERR_FILENO, parts[each], strlen(parts[each])) > 0;) each++;
    _exit(1);
}

static void print_usage(FILE *stream) {
    fprintf(stream,
            "Usage: %s [OPTIONS] NAME=FILE.npy ...\n\n"
            "Runs the model on arrays that numpy.save wrote. If it needs one input, NAME= may be left out.\n\n"
            "Inputs:\n",
            MODEL.name);
    for (const netkiln_tensor *each = MODEL.inputs; each < MODEL.inputs + MODEL.input_count; each++)
        fprintf(stream, "  %s: %s %s%s\n", each->name, each->dtype, each->shape_text,
                each->optional ? ", optional" : "");
    fputs("\nOutputs:\n", stream);
    for (const netkiln_tensor *each = MODEL.outputs; each < MODEL.outputs + MODEL.output_count; each++)
        fprintf(stream, "  %s: %s %s, in %s.npy\n", each->name, each->dtype, each->shape_text, each->identifier);
    fprintf(stream,
            "\nOptions:\n"
            "  -o, --output DIR  Where to write the outputs.  [default: .]\n"
            "  --weights FILE    [default: %s.weights, beside this program]\n"
            "  --threads N       The most threads to use.  [default: one for each CPU]\n"
            "  --repeat N        Run N more times, and report how long a run takes.\n"
            "  -h, --help\n",
            MODEL.name);
}

static int parse_count(const char *option, const char *text, long most) {
    char *end;
    long count = strtol(text, &end, 10);
    if (*end || count < 1 || count > most) die("%s takes a whole number from 1 to %ld, not '%s'", option, most, text);
    return (int)count;
}

static size_t length_if_named(const char *argument, const char *name) {
    size_t length = strlen(name);
    return !strncmp(argument, name, length) && argument[length] == '=' ? length + 1 : 0;
}

static size_t only_input(const char *path) {
    size_t required = 0, found = 0;
    for (size_t each = 0; each < MODEL.input_count; each++)
        if (!MODEL.inputs[each].optional) required++, found = each;
    if (strchr(path, '=') && access(path, F_OK))
        die("the model has no input named '%.*s'. --help lists the inputs.", (int)strcspn(path, "="), path);
    if (required != 1 && MODEL.input_count != 1)
        die("say which input '%s' is, as in NAME=%s. --help lists the inputs.", path, path);
    return found;
}

/* A name may itself hold an equals sign, so the longest that fits wins. */
static void parse_input(const char *argument, const char **paths) {
    size_t input = 0, longest = 0;
    for (int by_identifier = 0; by_identifier < 2; by_identifier++)
        for (size_t each = 0; each < MODEL.input_count; each++) {
            const netkiln_tensor *tensor = &MODEL.inputs[each];
            size_t length = length_if_named(argument, by_identifier ? tensor->identifier : tensor->name);
            if (length > longest) input = each, longest = length;
        }
    if (!longest) input = only_input(argument);
    if (paths[input]) die("input '%s' is given twice", MODEL.inputs[input].name);
    paths[input] = argument + longest;
}

static bool is_option(const char *argument, const char *name) {
    return !strcmp(argument, name) || length_if_named(argument, name);
}

/* Takes both "--name VALUE" and "--name=VALUE". */
static const char *take_value(char ***arguments) {
    const char *option = **arguments, *equals = strchr(option, '=');
    const char *value = equals ? equals + 1 : *++*arguments;
    if (!value || !*value) die("%s needs a value", option);
    return value;
}

static const char *weights_beside(const char *program) {
    static char path[PATH_MAX + NAME_MAX];
    if (readlink("/proc/self/exe", path, PATH_MAX - 1) < 0) snprintf(path, PATH_MAX, "%s", program);
    char *slash = strrchr(path, '/');
    snprintf(slash ? slash + 1 : path, NAME_MAX, "%s.weights", MODEL.name);
    return path;
}

static options parse_options(char **arguments) {
    options chosen = {.weights = weights_beside(arguments[0]), .folder = "."};
    if (!(chosen.input_paths = calloc(MODEL.input_count + 1, sizeof(char *)))) die("out of memory");
    while (*++arguments) {
        const char *argument = *arguments;
        if (is_option(argument, "-h") || is_option(argument, "--help")) {
            print_usage(stdout);
            exit(0);
        } else if (is_option(argument, "-o") || is_option(argument, "--output")) {
            chosen.folder = take_value(&arguments);
        } else if (is_option(argument, "--weights")) {
            chosen.weights = take_value(&arguments);
        } else if (is_option(argument, "--threads")) {
            chosen.threads = parse_count("--threads", take_value(&arguments), NETKILN_MAX_THREADS);
        } else if (is_option(argument, "--repeat")) {
            chosen.repeats = parse_count("--repeat", take_value(&arguments), 1000000000);
        } else if (argument[0] == '-' && !strchr(argument, '=')) {
            die("there is no option '%s'. --help lists the options.", argument);
        } else {
            parse_input(argument, chosen.input_paths);
        }
    }
    return chosen;
}

static void check_type(const netkiln_tensor *tensor, const npy_array *array) {
    /* The types that NumPy lacks are saved as plain bytes, but for float8_e5m2. */
    char kind = array->kind == 'f' && array->element_bytes == 1 ? 'V' : array->kind;
    if (kind == tensor->kind && array->element_bytes == tensor->element_bytes) return;
    const char *family = kind == 'f' ? "float" : kind == 'i' ? "int" : kind == 'u' ? "uint" : "void";
    char found[32] = "bool";
    if (kind != 'b') snprintf(found, sizeof found, "%s%zu", kind == 'c' ? "complex" : family, 8 * array->element_bytes);
    die("input '%s' has type %s, but the model takes %s. Convert it with x.astype('%s').", tensor->name, found,
        tensor->dtype, tensor->dtype);
}

static void check_shape(const netkiln_tensor *tensor, const npy_array *array) {
    bool fits = array->rank == tensor->rank;
    for (size_t axis = 0; fits && axis < array->rank; axis++)
        fits = tensor->sizes[axis] < 0 || (uint64_t)tensor->sizes[axis] == array->shape[axis];
    char shape[NPY_SHAPE_TEXT_BYTES];
    npy_format_shape(array, shape);
    if (!fits) die("input '%s' has shape %s, but the model takes %s.", tensor->name, shape, tensor->shape_text);
}

static npy_array read_input(const netkiln_tensor *tensor, const char *path) {
    char message[NETKILN_MESSAGE_BYTES];
    npy_array array;
    FILE *file = fopen(path, "rb");
    if (!file || !npy_read(file, &array, message)) die("cannot read '%s': %s", path, file ? message : strerror(errno));
    fclose(file);
    check_type(tensor, &array);
    check_shape(tensor, &array);
    return array;
}

static npy_array output_array(const netkiln_instance *instance, size_t output) {
    const netkiln_tensor *tensor = &MODEL.outputs[output];
    npy_array array = {.kind = tensor->kind, .element_bytes = tensor->element_bytes, .rank = tensor->rank};
    array.data = netkiln_take(instance, OUTPUT(output), array.shape, &array.count);
    return array;
}

typedef struct {
    char final[PATH_MAX], draft[PATH_MAX];
} output_paths;

static output_paths paths_of(const char *folder, size_t output) {
    output_paths paths;
    const char *name = MODEL.outputs[output].identifier;
    if (snprintf(paths.draft, PATH_MAX, "%s/.%s.npy.%ld.tmp", folder, name, (long)getpid()) >= PATH_MAX ||
        snprintf(paths.final, PATH_MAX, "%s/%s.npy", folder, name) >= PATH_MAX)
        die("the name of the output folder is too long");
    return paths;
}

static _Noreturn void abandon_outputs(const char *folder, size_t failed) {
    int reason = errno;
    for (size_t each = 0; each < MODEL.output_count; each++) unlink(paths_of(folder, each).draft);
    die("cannot write '%s': %s", paths_of(folder, failed).final, strerror(reason));
}

/* No file gets its name until all are whole. */
static void write_outputs(const netkiln_instance *instance, const char *folder) {
    /* An interruption waits, so that it leaves no drafts. A file size limit becomes an ordinary error. */
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    signal(SIGXFSZ, SIG_IGN);
    if (mkdir(folder, 0777) && errno != EEXIST) die("cannot make the folder '%s': %s", folder, strerror(errno));
    for (size_t each = 0; each < MODEL.output_count; each++) {
        npy_array array = output_array(instance, each);
        FILE *file = fopen(paths_of(folder, each).draft, "wb");
        if (!file || !npy_write(file, &array) || fflush(file) || fsync(fileno(file)) || fclose(file))
            abandon_outputs(folder, each);
    }
    for (size_t each = 0; each < MODEL.output_count; each++) {
        output_paths paths = paths_of(folder, each);
        if (rename(paths.draft, paths.final)) abandon_outputs(folder, each);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
}

static void list_outputs(const netkiln_instance *instance, const char *folder) {
    for (size_t each = 0; each < MODEL.output_count; each++) {
        char shape[NPY_SHAPE_TEXT_BYTES];
        npy_array array = output_array(instance, each);
        npy_format_shape(&array, shape);
        printf("%s: %s %s, in %s\n", MODEL.outputs[each].name, MODEL.outputs[each].dtype, shape,
               paths_of(folder, each).final);
    }
}

/* Gives the milliseconds that the run took. */
static double infer(netkiln_instance *instance) {
    char message[NETKILN_MESSAGE_BYTES];
    int64_t start = netkiln_clock();
    if (!INFER(instance, message)) die("%s", message);
    return (double)(netkiln_clock() - start) / 1e6;
}

static void report_times(netkiln_instance *instance, int repeats) {
    double total = 0, fastest = 0;
    for (int each = 0; each < repeats; each++) {
        double milliseconds = infer(instance);
        total += milliseconds;
        if (!each || milliseconds < fastest) fastest = milliseconds;
    }
    printf("%d runs: mean %.3f ms, fastest %.3f ms\n", repeats, total / repeats, fastest);
}

int main(int count, char **arguments) {
    char message[NETKILN_MESSAGE_BYTES];
    signal(SIGILL, explain_illegal_instruction);
    options chosen = parse_options(arguments);
    for (size_t each = 0; each < MODEL.input_count; each++) {
        if (chosen.input_paths[each] || MODEL.inputs[each].optional) continue;
        if (count > 1) die("input '%s' is missing. --help lists the inputs.", MODEL.inputs[each].name);
        print_usage(stderr);
        return 2;
    }
    netkiln_instance *instance = netkiln_open(WHOLE_MODEL, chosen.weights, chosen.threads, message);
    if (!instance) die("%s", message);
    for (size_t each = 0; each < MODEL.input_count; each++) {
        if (!chosen.input_paths[each]) continue;
        npy_array array = read_input(&MODEL.inputs[each], chosen.input_paths[each]);
        if (!netkiln_give(instance, INPUT(each), array.data, array.shape, message)) die("%s", message);
    }
    infer(instance);
    write_outputs(instance, chosen.folder);
    list_outputs(instance, chosen.folder);
    if (chosen.repeats) report_times(instance, chosen.repeats);
    return 0;
}
