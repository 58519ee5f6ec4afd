/* Finds Pliant's ELF note in a library's bytes, and writes or verifies its checksum. */
#include "runtime/library.h"

#include "base/error.h"
#include "runtime/device.h"

#include <elf.h>
#include <string.h>
#include <xxhash.h>

#if defined(__x86_64__)
enum { THIS_MACHINE = EM_X86_64 };
#elif defined(__aarch64__)
enum { THIS_MACHINE = EM_AARCH64 };
#else
enum { THIS_MACHINE = EM_NONE }; /* the system's loader decides */
#endif

typedef struct {
    const char *origin, *bytes;
    size_t length;
    Elf64_Ehdr header;
    size_t checksum_at, image_bytes; /* the checksum's offset; the image follows it */
} library_file;

static bool holds(const library_file *file, uint64_t offset, uint64_t bytes) {
    return offset <= file->length && bytes <= file->length - offset;
}

static Elf64_Phdr segment_of(const library_file *file, int index) {
    Elf64_Phdr segment;
    memcpy(&segment, file->bytes + file->header.e_phoff + (size_t)index * sizeof segment,
           sizeof segment);
    return segment;
}

static void search_notes(library_file *file, const Elf64_Phdr *segment) {
    int64_t alignment = segment->p_align == 8 ? 8 : 4;
    int64_t end = (int64_t)(segment->p_offset + segment->p_filesz);
    Elf64_Nhdr note;
    for (int64_t at = (int64_t)segment->p_offset; at + (int64_t)sizeof note <= end;) {
        memcpy(&note, file->bytes + at, sizeof note);
        int64_t contents = at + round_up((int64_t)sizeof note + note.n_namesz, alignment);
        if (contents + note.n_descsz <= end && note.n_type == LIBRARY_NOTE_TYPE &&
            note.n_namesz == sizeof LIBRARY_NOTE_OWNER && note.n_descsz >= LIBRARY_CHECKSUM_BYTES &&
            memcmp(file->bytes + at + sizeof note, LIBRARY_NOTE_OWNER, note.n_namesz) == 0) {
            file->checksum_at = (size_t)contents;
            file->image_bytes = note.n_descsz - LIBRARY_CHECKSUM_BYTES;
        }
        at = contents + round_up(note.n_descsz, alignment);
    }
}

static pli_status refuse_as_short(const library_file *file) {
    return FAIL(PLI_ERROR_FORMAT, "%s is damaged: it ends too soon, after %zu bytes", file->origin,
                file->length);
}

static pli_status find_note(library_file *file) {
    if (file->length && memcmp(file->bytes, ELFMAG, int_min((int64_t)file->length, SELFMAG)) != 0)
        return FAIL(PLI_ERROR_FORMAT, "%s is not an exported program: it is no shared library",
                    file->origin);
    if (!holds(file, 0, sizeof file->header)) return refuse_as_short(file);
    memcpy(&file->header, file->bytes, sizeof file->header);
    bool is_ours = file->header.e_ident[EI_CLASS] == ELFCLASS64 &&
                   file->header.e_phentsize == sizeof(Elf64_Phdr);
    int count = is_ours ? file->header.e_phnum : 0;
    if (count && !holds(file, file->header.e_phoff, (size_t)count * sizeof(Elf64_Phdr)))
        return refuse_as_short(file);
    for (int i = 0; i < count; i++) {
        Elf64_Phdr segment = segment_of(file, i);
        if (!holds(file, segment.p_offset, segment.p_filesz)) return refuse_as_short(file);
        if (segment.p_type == PT_NOTE) search_notes(file, &segment);
    }
    if (file->checksum_at) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "%s is not an exported program: it is a library or a program of another kind",
                file->origin);
}

static uint64_t hash_range(const library_file *file, int64_t begin, int64_t end, uint64_t seed) {
    return begin < end ? XXH64(file->bytes + begin, (size_t)(end - begin), seed) : seed;
}

static uint64_t checksum_of(const library_file *file) {
    Elf64_Ehdr header = file->header;
    header.e_shoff = header.e_shentsize = header.e_shnum = header.e_shstrndx = 0;
    uint64_t hash = XXH64(&header, sizeof header, 0);
    int64_t checksum_at = (int64_t)file->checksum_at;
    for (int i = 0; i < header.e_phnum; i++) {
        Elf64_Phdr segment = segment_of(file, i);
        if (segment.p_type != PT_LOAD) continue;
        int64_t begin = int_max((int64_t)segment.p_offset, sizeof header),
                end = (int64_t)(segment.p_offset + segment.p_filesz);
        hash = hash_range(file, begin, int_min(end, checksum_at), hash);
        hash = hash_range(file, int_max(begin, checksum_at + LIBRARY_CHECKSUM_BYTES), end, hash);
    }
    return hash;
}

pli_status library_write_checksum(const char *origin, char *bytes, size_t length) {
    library_file file = {.origin = origin, .bytes = bytes, .length = length};
    TRY(find_note(&file));
    memcpy(bytes + file.checksum_at, &(uint64_t){checksum_of(&file)}, LIBRARY_CHECKSUM_BYTES);
    return PLI_OK;
}

static const char *machine_name(int machine) {
    return machine == EM_X86_64 ? "x86-64" : machine == EM_AARCH64 ? "arm64" : "another processor";
}

static pli_status check(library_file *file) {
    TRY(find_note(file));
    if (memcmp(file->bytes + file->checksum_at, &(uint64_t){checksum_of(file)},
               LIBRARY_CHECKSUM_BYTES) != 0)
        return FAIL(PLI_ERROR_FORMAT, "%s is damaged: its checksum does not match", file->origin);
    if (THIS_MACHINE != EM_NONE && file->header.e_machine != THIS_MACHINE)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s was built for %s, and this machine is %s",
                    file->origin, machine_name(file->header.e_machine), machine_name(THIS_MACHINE));
    return PLI_OK;
}

pli_program *library_inspect(const char *origin, const char *bytes, size_t length) {
    library_file file = {.origin = origin, .bytes = bytes, .length = length};
    if (check(&file) != PLI_OK) return NULL;
    return image_read(origin, &cpu_device, bytes + file.checksum_at + LIBRARY_CHECKSUM_BYTES,
                      file.image_bytes);
}
