/* Runs an export of plain decode without Python, on an NVIDIA or an AMD GPU, and checks the result.
 *
 *     deltawave compile --arch sm_90 -o export
 *     gcc -O2 examples/launch.c -o launch -ldl -lm
 *     ./launch export [DRIVER_LIBRARY]
 *
 * Sizes, types, arguments and the grid all come from the manifest. It needs neither vendor's headers.
 */
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))
enum { ROWS = 3, SLOTS = 5, MAX_TENSORS = 32 };
static const int SLOT_OF_ROW[ROWS] = {3, -1, 1}; /* The second row is idle. */

/* JSON, read in place: a value is a pointer to its first character, and NULL if it is missing. */

typedef const char *Json;

static Json next(Json p) { return p + strspn(p, " \t\r\n,:"); }

static Json after(Json p) {
    if (*p == '"') {
        for (p++; *p && *p != '"'; p++) p += *p == '\\' && p[1];
    } else if (*p == '{' || *p == '[') {
        for (p = next(p + 1); *p && *p != '}' && *p != ']';) p = after(p);
    } else {
        return next(p + strcspn(p, ",}]"));
    }
    return next(p + !!*p);
}

static Json item(Json list, int index) {
    Json p = next(list + 1);
    for (; *p && *p != '}' && *p != ']'; p = after(p))
        if (!index--) return p;
    return NULL;
}

static int is(Json p, const char *text) {
    return *p == '"' && !strncmp(p + 1, text, strlen(text)) && p[1 + strlen(text)] == '"';
}

static Json optional(Json object, const char *name) {
    for (int i = 0; item(object, i); i += 2)
        if (is(item(object, i), name)) return item(object, i + 1);
    return NULL;
}

static Json field(Json object, const char *name) {
    Json value = optional(object, name);
    if (!value) FAIL("the manifest has no field %s", name);
    return value;
}

static char *text(Json p) { return strndup(p + 1, strcspn(p + 1, "\"")); }
static long count(Json p) { return is(p, "rows") ? ROWS : is(p, "slots") ? SLOTS : atol(p); }

static char *read_file(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) FAIL("cannot read %s", path);
    long size = ftell(file);
    char *content = calloc(size + 1, 1); /* PTX and JSON end with a zero. */
    rewind(file);
    if (!content || fread(content, 1, size, file) != (size_t)size) FAIL("cannot read %s", path);
    fclose(file);
    return content;
}

/* The two drivers' calls differ only in name. */

static void *driver;
static int is_amd;

#define CALL(cuda, hip, types, ...)                                                  \
    do {                                                                             \
        const char *name = is_amd ? hip : cuda;                                      \
        int(*function) types = dlsym(driver, name);                                  \
        int status = function ? function(__VA_ARGS__) : -1;                          \
        if (status) FAIL("%s failed with status %d", name, status);                  \
    } while (0)

static void open_driver(const char *library) {
    if (!(driver = dlopen(library, RTLD_NOW))) FAIL("%s", dlerror());
    CALL("cuInit", "hipInit", (unsigned), 0);
    if (is_amd) return;
    int device;
    void *context;
    CALL("cuDeviceGet", "", (int *, int), &device, 0);
    CALL("cuDevicePrimaryCtxRetain", "", (void **, int), &context, device);
    CALL("cuCtxSetCurrent", "", (void *), context);
}

/* Tensors, each with a copy on the host and one on the GPU. */

typedef struct {
    char *name;
    Json shape, strides;
    size_t length, bytes;
    int is_bf16;
    void *host, *gpu;
} Tensor;

typedef union { uint32_t bits; float value; } Word;

static Tensor tensors[MAX_TENSORS];

static Tensor *tensor(const char *name) {
    for (Tensor *t = tensors; t->name; t++)
        if (!strcmp(t->name, name)) return t;
    FAIL("the manifest has no tensor %s", name);
}

static double get(const Tensor *t, size_t i) {
    return (Word){t->is_bf16 ? (uint32_t)((uint16_t *)t->host)[i] << 16 : ((uint32_t *)t->host)[i]}.value;
}

static void create(Tensor *t, Json name, Json about) {
    Json type = field(about, "type");
    if (is(type, "f16")) FAIL("%s is f16; this example takes bf16 and f32", text(name));
    *t = (Tensor){.name = text(name), .shape = field(about, "shape"), .strides = field(about, "strides")};
    t->length = count(item(t->shape, 0)) * atol(item(t->strides, 0));
    t->is_bf16 = is(type, "bf16");
    t->host = malloc(t->bytes = t->length * (t->is_bf16 ? 2 : 4));
    for (size_t i = 0; i < t->length; i++) {
        Word x = {.value = 2.0f * rand() / (float)RAND_MAX - 1};
        if (t->is_bf16) ((uint16_t *)t->host)[i] = x.bits >> 16;
        else ((uint32_t *)t->host)[i] = is(type, "i32") ? (uint32_t)SLOT_OF_ROW[i] : x.bits;
    }
    CALL("cuMemAlloc_v2", "hipMalloc", (void **, size_t), &t->gpu, t->bytes);
    CALL("cuMemcpyHtoD_v2", "hipMemcpyHtoD", (void *, void *, size_t), t->gpu, t->host, t->bytes);
}

/* One entry of "launches". This is all that a program of your own needs. */
static void launch(const char *folder, Json about) {
    size_t size = atol(field(about, "argument_bytes"));
    char *arguments = calloc(size, 1);
    Json argument;
    for (int i = 0; (argument = item(field(about, "arguments"), i)); i++) {
        Json name = field(argument, "name"), type = field(argument, "type"), value = optional(argument, "value");
        void *place = arguments + atol(field(argument, "offset"));
        if (type[1] == '*') *(void **)place = tensor(text(name))->gpu;
        else if (is(type, "f32")) *(float *)place = atof(value);
        else if (is(type, "i32")) *(int32_t *)place = count(value ? value : name);
        else *(int64_t *)place = count(value ? value : name);
    }
    void *module, *kernel, *extra[] = {(void *)1, arguments, (void *)2, &size, is_amd ? (void *)3 : NULL};
    char *code = read_file(folder, text(field(about, "code")));
    CALL("cuModuleLoadData", "hipModuleLoadData", (void **, void *), &module, code);
    CALL("cuModuleGetFunction", "hipModuleGetFunction", (void **, void *, char *), &kernel, module,
         text(field(about, "symbol")));
    unsigned grid = ROWS * atol(field(field(about, "grid"), "per_row")), block = atol(field(about, "block"));
    CALL("cuLaunchKernel", "hipModuleLaunchKernel",
         (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **),
         kernel, grid, 1, 1, block, 1, 1, 0, NULL, NULL, extra);
}

/* The layer in double precision, and the comparison with it. */

static void reference(double *out, double *state) {
    Tensor *q = tensor("q"), *k = tensor("k"), *v = tensor("v"), *a = tensor("a"), *pool = tensor("state");
    long hk = atol(item(q->shape, 1)), dk = atol(item(q->shape, 2));
    long hv = atol(item(v->shape, 1)), dv = atol(item(v->shape, 2)), decays = item(a->shape, 2) ? dk : 1;
    long down = atol(item(pool->strides, 2)), across = atol(item(pool->strides, 3));
    for (size_t i = 0; i < pool->length; i++) state[i] = get(pool, i);
    for (long head = 0; head < ROWS * hv; head++) {
        long slot = SLOT_OF_ROW[head / hv], h = head % hv, key = head / (hv / hk) * dk;
        if (slot < 0) continue;
        double qq = 1e-6, kk = 1e-6, beta = 1 / (1 + exp(-get(tensor("b"), head))), decay[512];
        for (long d = 0; d < dk; d++) {
            double x = get(a, head * decays + d % decays) + get(tensor("dt_bias"), h * decays + d % decays);
            decay[d] = exp(-exp(get(tensor("A_log"), h)) * log1p(exp(x)));
            qq += pow(get(q, key + d), 2), kk += pow(get(k, key + d), 2);
        }
        for (long r = 0; r < dv; r++) {
            double *s = state + (slot * hv + h) * dv * dk + r * down, u = get(v, head * dv + r);
            for (long d = 0; d < dk; d++) u -= (s[d * across] *= decay[d]) * get(k, key + d) / sqrt(kk);
            for (long d = 0; d < dk; d++) {
                s[d * across] += beta * u * get(k, key + d) / sqrt(kk);
                out[head * dv + r] += s[d * across] * get(q, key + d) / sqrt(qq * dk);
            }
        }
    }
}

static int agrees(Tensor *t, const double *want) {
    CALL("cuMemcpyDtoH_v2", "hipMemcpyDtoH", (void *, void *, size_t), t->host, t->gpu, t->bytes);
    double error = 0, norm = 0, limit = t->is_bf16 ? 4e-3 : 1e-5;
    for (size_t i = 0; i < t->length; i++) error += pow(get(t, i) - want[i], 2), norm += pow(want[i], 2);
    printf("%s: relative error %.1e, limit %.0e\n", t->name, sqrt(error / norm), limit);
    return sqrt(error / norm) <= limit;
}

int main(int argc, char **argv) {
    if (argc < 2) FAIL("usage: %s EXPORT_FOLDER [DRIVER_LIBRARY]", argv[0]);
    Json manifest = next(read_file(argv[1], "manifest.json")), listed = field(manifest, "tensors");
    if (atol(field(manifest, "format")) != 1) FAIL("this example reads manifests of format 1");
    if (optional(listed, "taps") || optional(listed, "z") || !is(field(manifest, "gate_form"), "softplus"))
        FAIL("this example checks plain decode: export without --conv, --norm and --lower-bound");
    is_amd = !strncmp(field(manifest, "target"), "\"gfx", 4);
    open_driver(argc > 2 ? argv[2] : is_amd ? "libamdhip64.so" : "libcuda.so.1");

    for (int i = 0; i < MAX_TENSORS - 1 && item(listed, 2 * i); i++)
        create(tensors + i, item(listed, 2 * i), item(listed, 2 * i + 1));
    double *out = calloc(tensor("out")->length, sizeof *out), *state = calloc(tensor("state")->length, sizeof *state);
    reference(out, state);
    Json launches = field(manifest, "launches");
    for (int i = 0; item(launches, i); i++) launch(argv[1], item(launches, i));
    int right = agrees(tensor("out"), out) & agrees(tensor("state"), state);
    puts(right ? "right" : "WRONG");
    return !right;
}
