/* Saving and restoring a sharded optimizer. Moments are sent to rank 0 in pieces, ordered by
 * parameter and then by rank. */
#include "nn/train/shards.h"

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "nn/train/replica.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PIECE_BYTES = 4 << 20 };

typedef struct {
    const pli_train_state *state;
    file_draft file; /* only rank 0 uses the file and the piece */
    char *piece;
} spool;

/* The private store's tensors are row-major, so viewing one cannot fail. */
static char *own_part(const pli_train_state *state, const char *moment) {
    pli_tensor view = {0};
    pli_store_view(state->private_store, moment, &view);
    return view.data;
}

static pli_status pass_part(spool *to, const parameter *item, const char *moment, int from) {
    pli_communicator *ranks = to->state->communicator;
    int own = pli_communicator_rank(ranks);
    if (own != 0 && own != from) return PLI_OK;
    int64_t bytes =
        part_of_rank(to->state, item, from).count * (int64_t)pli_dtype_size(item->dtype);
    for (int64_t done = 0; done < bytes; done += PIECE_BYTES) {
        size_t length = (size_t)int_min(PIECE_BYTES, bytes - done);
        char *piece = own == from ? own_part(to->state, moment) + done : to->piece;
        if (own != 0) ranks_send(ranks, 0, piece, length);
        if (own != from) ranks_receive(ranks, from, piece, length);
        TRY(ranks_wait(ranks));
        if (own == 0) fwrite(piece, 1, length, to->file.stream);
    }
    return PLI_OK;
}

static pli_status fill(spool *to) {
    const pli_train_state *state = to->state;
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        for (int m = 0; m < MAX_MOMENTS && item->moments[m]; m++)
            for (int from = 0; from < pli_communicator_ranks(state->communicator); from++)
                TRY(pass_part(to, item, item->moments[m], from));
    }
    return PLI_OK;
}

static pli_status map_file(gathered_shards *whole, const file_draft *file) {
    if (fflush(file->stream) != 0 || ferror(file->stream)) return file_fail("write", file->path);
    size_t bytes = (size_t)ftello(file->stream);
    if (bytes == 0) return PLI_OK;
    if (!file->temporary_path)
        return FAIL(PLI_ERROR_IO, "a sharded state is saved in a file, and %s is none", file->path);
    int descriptor = open(file->temporary_path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return file_fail("read", file->temporary_path);
    void *mapping = mmap(NULL, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
    pli_status status = mapping == MAP_FAILED ? file_fail("read", file->temporary_path) : PLI_OK;
    close(descriptor);
    if (status == PLI_OK) *whole = (gathered_shards){mapping, bytes};
    return status;
}

pli_status shards_gather(gathered_shards *whole, const pli_train_state *state, const char *path,
                         tensor_list *all) {
    spool to = {.state = state};
    bool writes = pli_communicator_rank(state->communicator) == 0;
    pli_status status = writes ? file_draft_open(&to.file, path) : PLI_OK;
    if (status == PLI_OK && writes && !(to.piece = mem_alloc(PIECE_BYTES)))
        status = PLI_ERROR_MEMORY;
    status = ranks_vote(state->communicator, CALL_SAVE, status, 0, NULL);
    if (status == PLI_OK) status = fill(&to);
    if (status == PLI_OK && writes) status = map_file(whole, &to.file);
    file_draft_abandon(&to.file);
    mem_free(to.piece);

    char *next = whole->mapping;
    for (int i = 0; next && i < all->tensors.count; i++) {
        pli_tensor *tensor = &all->tensors.items[i];
        if (tensor->data) continue;
        tensor->data = next;
        next += (size_t)pli_tensor_count(tensor) * pli_dtype_size(tensor->dtype);
    }
    return status;
}

void shards_release(gathered_shards *whole) {
    if (whole->mapping) munmap(whole->mapping, whole->bytes);
}

void shards_restore(const pli_train_state *state, const pli_tensor_file *file) {
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        element_range part = updated_part(state, item);
        size_t element_bytes = pli_dtype_size(item->dtype);
        for (int m = 0; part.count && m < MAX_MOMENTS && item->moments[m]; m++) {
            pli_tensor saved;
            pli_tensor_file_get(file, item->moments[m], &saved);
            memcpy(own_part(state, item->moments[m]),
                   (const char *)saved.data + (size_t)part.first * element_bytes,
                   (size_t)part.count * element_bytes);
            pli_tensor_file_evict(file, item->moments[m]);
        }
    }
}
