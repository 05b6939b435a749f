/* A stand-in for libamdhip64 with two devices. Like HIP, it finds a launch's arguments through the code object's
 * metadata. It refuses a launch that disagrees with that, and reports the others, argument by argument. */
#define _GNU_SOURCE
#include <elf.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, NOT_FOUND = 500, LAUNCH_FAILURE = 719 };
typedef struct { const uint8_t *image, *start, *end; int device; } Module;

/* What a test sets and reads. */
const char *failing;
int device;
void (*on_argument)(const char *name, int name_length, const void *bytes, int size);
void (*on_launch)(const void *image, unsigned grid, unsigned block, void *stream, int device);

#define ENTER if (failing && !strcmp(failing, __func__)) return LAUNCH_FAILURE

/* The metadata is msgpack with sorted keys, so the next key of some name belongs to the same argument. */
static const uint8_t *value_of(const Module *module, const uint8_t *from, const char *key) {
    char packed[32] = {0xa0 | strlen(key)};
    const uint8_t *found = memmem(from, module->end - from, strcat(packed, key), strlen(key) + 1);
    return found ? found + strlen(key) + 1 : NULL;
}

static unsigned number(const uint8_t *p) { return *p == 0xcc ? p[1] : *p == 0xcd ? p[1] << 8 | p[2] : *p; }
static const char *letters(const uint8_t *p) { return (const char *)p + 1 + (*p == 0xd9); }
static int length(const uint8_t *p) { return *p == 0xd9 ? p[1] : *p & 31; }

const char *hipGetErrorString(int status) { return status == LAUNCH_FAILURE ? "unspecified launch failure" : "refused"; }
int hipInit(unsigned flags) { return flags ? INVALID_VALUE : 0; }
int hipGetDevice(int *id) { ENTER; *id = device; return 0; }
int hipSetDevice(int id) { ENTER; return id < 0 || id > 1 ? INVALID_DEVICE : (device = id, 0); }
int hipMalloc(void **memory, size_t size) { return !(*memory = malloc(size)); }
int hipMemcpyHtoD(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
int hipMemcpyDtoH(void *to, void *from, size_t size) { return !memcpy(to, from, size); }

int hipModuleLoadData(Module **module, const void *image) {
    ENTER;
    const Elf64_Ehdr *elf = image;
    if (memcmp(image, ELFMAG, SELFMAG) || elf->e_machine != EM_AMDGPU || elf->e_type != ET_DYN) return INVALID_IMAGE;
    const uint8_t *bytes = image;
    const Elf64_Phdr *segment = (const void *)(bytes + elf->e_phoff);
    for (int i = 0; i < elf->e_phnum; i++, segment++) {
        if (segment->p_type != PT_NOTE) continue;
        *module = malloc(sizeof **module);
        **module = (Module){bytes, bytes + segment->p_offset, bytes + segment->p_offset + segment->p_filesz, device};
        return 0;
    }
    return INVALID_IMAGE;
}

int hipModuleGetFunction(Module **function, Module *module, const char *name) {
    ENTER;
    const uint8_t *symbol = value_of(module, module->start, ".symbol");
    *function = module;
    return length(symbol) == (int)strlen(name) + 3 && !memcmp(letters(symbol), name, strlen(name)) ? 0 : NOT_FOUND;
}

int hipModuleLaunchKernel(Module *f, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block, unsigned block_y,
                          unsigned block_z, unsigned dynamic_lds, void *stream, void **parameters, void **extra) {
    ENTER;
    if (f->device != device) return INVALID_DEVICE;
    if (!grid || grid_y * grid_z * block_y * block_z != 1 || dynamic_lds || parameters) return INVALID_VALUE;
    if (extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4] != (void *)3) return INVALID_VALUE;
    if (block != number(value_of(f, f->start, ".max_flat_workgroup_size"))) return INVALID_VALUE;
    if (*(size_t *)extra[3] != number(value_of(f, f->start, ".kernarg_segment_size"))) return INVALID_VALUE;
    for (const uint8_t *p = f->start, *offset; (offset = value_of(f, p, ".offset")); p = offset) {
        const uint8_t *name = value_of(f, p, ".name"), *size = value_of(f, offset, ".size");
        if (name > offset) return INVALID_VALUE; /* A hidden argument, which nothing here fills in. */
        if (on_argument) on_argument(letters(name), length(name), (char *)extra[1] + number(offset), number(size));
    }
    if (on_launch) on_launch(f->image, grid, block, stream, device);
    return 0;
}
