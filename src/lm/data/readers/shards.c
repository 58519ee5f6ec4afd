/* Finding the shards of a data set among the other files that it is published with. */
#include "lm/data/readers/shards.h"

#include "base/error.h"
#include "base/file.h"
#include "lm/common/span.h"

#include <ctype.h>
#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DEEPEST_FOLDER = 16, MOST_NAMED = 8 };

#define DIGITS "0123456789"

/* Unsupported formats are listed too, so that such a shard is refused instead of skipped. */
static const char compressed_extensions[] = ".gz .gzip .zst .zstd .xz .bz2 .lz4 .zip";
static const char unsupported_extensions[] = ".feather .xlsx .xls .tar .tgz .avro .orc";

/* ---- Names ---- */

/* Whether `word` is in the space-separated `list`, in any letter case. */
static bool is_listed(span word, const char *list) {
    for (size_t length; *list; list += length + (list[length] == ' ')) {
        length = strcspn(list, " ");
        if (length == word.length && strncasecmp(list, word.bytes, length) == 0) return true;
    }
    return false;
}

static span last_extension(span name) {
    const char *dot = memrchr(name.bytes, '.', name.length);
    return span_from(name, dot ? (size_t)(dot - name.bytes) : name.length);
}

bool shard_has_compressed_extension(const char *name) {
    return is_listed(last_extension(span_of(name)), compressed_extensions);
}

static span decompressed_name(const char *name) {
    span whole = span_of(name);
    if (shard_has_compressed_extension(name)) whole.length -= last_extension(whole).length;
    return whole;
}

static span extension_of(const char *path) {
    return last_extension(decompressed_name(basename(path)));
}

bool shard_has_extension(const char *name, const char *extensions) {
    return is_listed(extension_of(name), extensions);
}

pli_data_format shard_format(const char *name) {
    static const char *const extensions[] = {[PLI_DATA_JSON] = ".jsonl .ndjson .json",
                                             [PLI_DATA_TEXT] = ".txt .md",
                                             [PLI_DATA_CSV] = ".csv",
                                             [PLI_DATA_TSV] = ".tsv",
                                             [PLI_DATA_PARQUET] = ".parquet .parq .pq"};
    for (int format = 0; format < COUNT_OF(extensions); format++)
        if (extensions[format] && shard_has_extension(name, extensions[format]))
            return (pli_data_format)format;
    return PLI_DATA_DEFAULT;
}

/* Whether the file describes a data set, and is no part of it. */
static bool is_metadata(const char *path) {
    const char *name = basename(path);
    bool prose = shard_format(name) == PLI_DATA_TEXT || !shard_format(name);
    if (prose && is_listed((span){name, strcspn(name, ".-_")}, "readme")) return true;
    if (prose && is_listed((span){name, strcspn(name, ".")},
                           "license licence copying notice changelog citation"))
        return true;
    return is_listed(
        span_of(name),
        "dataset_info.json dataset_infos.json dataset_dict.json croissant.json requirements.txt");
}

/* ---- Splits ---- */

/* The split that a word of the path names, the last if several do, or NULL. *folder gets the part
 * of the path above that word. */
static const char *split_named(const char *path, span *folder) {
    static const char *const splits[][2] = {
        {"train", "train training trainset"},
        {"validation", "validation valid val dev valset validset devset"},
        {"test", "test testing testset holdout heldout"},
        {"eval", "eval evaluation evalset"}};
    const char *split = NULL, *name = path;
    *folder = (span){path, 0};
    for (const char *at = path; *at;) {
        span word = {at, 0};
        /* A capital after a small letter starts a word, as in "TestData". */
        while (isupper((uint8_t)at[word.length])) word.length++;
        while (islower((uint8_t)at[word.length])) word.length++;
        for (int i = 0; i < COUNT_OF(splits); i++)
            if (is_listed(word, splits[i][1]))
                split = splits[i][0], folder->length = (size_t)(name - path);
        if (*at == '/') name = at + 1;
        at += word.length ? word.length : 1;
    }
    return split;
}

/* For "NAME-00002-of-00005.parquet", the length of NAME, and *total = 5. Otherwise 0. */
static size_t numbered_prefix(const char *path, long *total) {
    for (const char *dash = basename(path); (dash = strchr(dash, '-')); dash++) {
        const char *of = dash + 1 + strspn(dash + 1, DIGITS);
        if (of == dash + 1 || strncmp(of, "-of-", 4) != 0 || !isdigit((uint8_t)of[4])) continue;
        *total = strtol(of + 4, NULL, 10);
        return (size_t)(dash - path);
    }
    return 0;
}

/* Names the split of a file, with its subset if that has a folder, as in "main/train". */
static void add_split(text_buffer *out, const char *path) {
    span folder;
    const char *split = split_named(path, &folder);
    size_t prefix = numbered_prefix(path, &(long){0});
    text_append(out, path, prefix ? prefix : folder.length);
    if (split && !prefix) text_add(out, split);
}

/* The length of the folders that all the paths start with. */
static size_t shared_folder(const char *const *paths, int count) {
    size_t shared = 0;
    for (size_t at = 0; paths[0][at]; at++) {
        for (int i = 1; i < count; i++)
            if (paths[i][at] != paths[0][at]) return shared;
        if (paths[0][at] == '/') shared = at + 1;
    }
    return shared;
}

/* A folder must hold one split. A list of files is refused only if their names show different
 * splits. */
static pli_status check_one_split(const char *const *paths, int count, const char *folder) {
    text_buffer splits[MOST_NAMED] = {0}, named = {0};
    size_t shared = shared_folder(paths, count);
    int found = 0;
    bool failed = false;
    for (int i = 0; i < count && found < MOST_NAMED; i++) {
        const char *path = paths[i] + shared, *split = split_named(path, &(span){0});
        if (!folder && !split) continue;
        text_truncate(&splits[found], 0);
        if (folder)
            add_split(&splits[found], path);
        else
            text_add(&splits[found], split);
        failed |= splits[found].failed;
        int same = 0;
        while (strcmp(text_string(&splits[same]), text_string(&splits[found])) != 0) same++;
        if (same < found) continue;
        text_printf(&named, "%s%s (%s)", found ? ", " : "",
                    splits[found].length ? splits[found].bytes : "no split",
                    folder ? paths[i] + strlen(folder) + 1 : paths[i]);
        found++;
    }
    pli_status status =
        failed || named.failed ? mem_fail(1)
        : found < 2            ? PLI_OK
        : folder
            ? FAIL(PLI_ERROR_ARGUMENT, "%s is ambiguous: name the files of one of its splits, %s",
                   folder, named.bytes)
            : FAIL(PLI_ERROR_ARGUMENT,
                   "the files are of several splits; name those of one or, to mix them, give "
                   "each its own --data (mix_splits): %s",
                   named.bytes);
    for (int i = 0; i < MOST_NAMED; i++) text_free(&splits[i]);
    text_free(&named);
    return status;
}

/* ---- Folders ---- */

static pli_status walk(shard_list *files, const char *folder, int depth, arena *memory);

static pli_status visit(shard_list *files, const char *folder, const char *name, int depth,
                        arena *memory) {
    if (*name == '.' || strncmp(name, "__", 2) == 0 || strcmp(name, "_SUCCESS") == 0) return PLI_OK;
    size_t room = strlen(folder) + strlen(name) + 2;
    char *path = arena_alloc(memory, room, 1);
    if (!path) return PLI_ERROR_MEMORY;
    snprintf(path, room, "%s/%s", folder, name);
    struct stat info;
    if (stat(path, &info) != 0) return file_fail("read", path);
    if (S_ISDIR(info.st_mode)) return walk(files, path, depth + 1, memory);
    if (!S_ISREG(info.st_mode) || is_metadata(name)) return PLI_OK;
    return VEC_PUSH(memory, files, path) ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status walk(shard_list *files, const char *folder, int depth, arena *memory) {
    if (depth > DEEPEST_FOLDER)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s is more than %d folders deep; do links make a loop?",
                    folder, DEEPEST_FOLDER);
    DIR *listing = opendir(folder);
    if (!listing) return file_fail("read", folder);
    pli_status status = PLI_OK;
    for (struct dirent *entry; status == PLI_OK && (entry = readdir(listing));)
        status = visit(files, folder, entry->d_name, depth, memory);
    closedir(listing);
    return status;
}

/* Numbers compare by value and the rest by byte. strverscmp would put 010 before 9. */
static int compare_naturally(const void *first, const void *second) {
    const char *whole_a = *(const char *const *)first, *whole_b = *(const char *const *)second;
    for (const char *a = whole_a, *b = whole_b; *a || *b;) {
        size_t length = 1;
        if (isdigit((uint8_t)*a) && isdigit((uint8_t)*b)) {
            a += strspn(a, "0"), b += strspn(b, "0");
            length = strspn(a, DIGITS);
            if (length != strspn(b, DIGITS)) return length < strspn(b, DIGITS) ? -1 : 1;
        }
        int order = memcmp(a, b, length);
        if (order) return order;
        a += length, b += length;
    }
    return strcmp(whole_a, whole_b);
}

/* A folder's data is its files of the lowest rank. Rank 0 is for files that are never data. */
static int rank_of(const char *path, pli_data_format wanted) {
    pli_data_format format = shard_format(path);
    if (shard_has_extension(path, ".md")) return wanted == PLI_DATA_TEXT ? 2 : 0;
    if (wanted) return format == wanted ? 1 : format ? 3 : extension_of(path).length ? 4 : 2;
    if (shard_has_extension(path, ".arrow"))
        return 1; /* The error for Arrow is clearer than the one for mixed formats. */
    return format || shard_has_extension(path, unsupported_extensions) ||
                   shard_has_compressed_extension(path)
               ? 2
               : 0;
}

static void keep_data(shard_list *files, pli_data_format wanted) {
    int lowest = 0, kept = 0;
    for (int i = 0; i < files->count; i++) {
        int rank = rank_of(files->items[i], wanted);
        if (rank && (!lowest || rank < lowest)) lowest = rank, kept = 0;
        if (rank && rank == lowest) files->items[kept++] = files->items[i];
    }
    files->count = kept;
}

static pli_status check_complete(const shard_list *files, const char *folder) {
    const char *first = files->items[0];
    for (int i = 1; i < files->count; i++) {
        const char *path = files->items[i], *before = files->items[i - 1];
        span extension = extension_of(path), name = decompressed_name(path),
             other = decompressed_name(before);
        if (extension.length != extension_of(first).length ||
            strncasecmp(extension.bytes, extension_of(first).bytes, extension.length) != 0)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "%s is ambiguous: it has files of two kinds, %s and %s; name those to read",
                        folder, first, path);
        if (name.length == other.length && span_starts_with(name, other))
            return FAIL(PLI_ERROR_ARGUMENT,
                        "%s is ambiguous: %s and %s may be the same data; name the files to read",
                        folder, before, path);
    }
    TRY(check_one_split(files->items, files->count, folder));
    long total = 0;
    if (!numbered_prefix(first, &total) || total == files->count) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "%s has %d shard%s, but the name %s says %ld; to read just these, name them",
                folder, files->count, files->count == 1 ? "" : "s", basename(first), total);
}

static pli_status add_folder(shard_list *shards, char *folder, pli_data_format wanted,
                             arena *memory) {
    for (size_t end = strlen(folder); end > 1 && folder[end - 1] == '/';) folder[--end] = '\0';
    shard_list files = {0};
    TRY(walk(&files, folder, 0, memory));
    keep_data(&files, wanted);
    if (!files.count)
        return FAIL(PLI_ERROR_FORMAT,
                    "the folder %s has no .jsonl, .json, .parquet, .csv, .tsv or .txt file; name "
                    "the files, or their format (--format)",
                    folder);
    qsort(files.items, (size_t)files.count, sizeof *files.items, compare_naturally);
    TRY(check_complete(&files, folder));
    for (int i = 0; i < files.count; i++)
        if (!VEC_PUSH(memory, shards, files.items[i])) return PLI_ERROR_MEMORY;
    return PLI_OK;
}

static pli_status add_path(shard_list *shards, const char *given, pli_data_format wanted,
                           arena *memory) {
    char *path = arena_string(memory, given);
    if (!path) return PLI_ERROR_MEMORY;
    if (strcmp(path, "-") != 0) {
        struct stat info;
        if (stat(path, &info) != 0 || eaccess(path, R_OK) != 0) return file_fail("read", path);
        if (S_ISDIR(info.st_mode)) return add_folder(shards, path, wanted, memory);
    }
    return VEC_PUSH(memory, shards, path) ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_status shards_list(shard_list *shards, const char *const *paths, size_t count,
                       const pli_data_options *options, arena *memory) {
    if (!count) return FAIL(PLI_ERROR_ARGUMENT, "no data file is named");
    /* A shell's * also matches a README and the like. If all the files are prose, they are meant.
     */
    bool has_data = false;
    for (size_t i = 0; i < count; i++)
        has_data |= !is_metadata(paths[i]) && !shard_has_extension(paths[i], ".md");
    for (size_t i = 0; i < count; i++)
        if (has_data && is_metadata(paths[i]))
            pli_report(PLI_LOG_WARNING, "skipped %s, which describes the data", paths[i]);
        else
            TRY(add_path(shards, paths[i], options->format, memory));
    if (count == 1 || options->mix_splits) return PLI_OK;
    return check_one_split(shards->items, shards->count, NULL);
}
