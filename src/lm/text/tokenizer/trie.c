/* Building a trie from the sorted tokens, in which those below any node are adjacent. */
#include "lm/text/tokenizer/trie.h"

#include <stdlib.h>

typedef struct {
    span text;
    int32_t id;
} trie_key;

/* The keys below a node, all of which share their first `depth` bytes. */
typedef struct {
    int32_t start, end, depth;
} key_range;

static size_t shared_length(span a, span b) {
    size_t length = 0;
    while (length < a.length && length < b.length && a.bytes[length] == b.bytes[length]) length++;
    return length;
}

static int compare_keys(const void *left, const void *right) {
    span a = ((const trie_key *)left)->text, b = ((const trie_key *)right)->text;
    size_t shared = shared_length(a, b);
    if (shared < a.length && shared < b.length) return a.bytes[shared] - b.bytes[shared];
    return (a.length > b.length) - (a.length < b.length);
}

static void link_nodes(token_trie *trie, const token_vocab *vocab, const trie_key *keys,
                       key_range *ranges) {
    int32_t count = 1;
    for (int32_t node = 0; node < count; node++) {
        key_range range = ranges[node];
        int32_t next = range.start, id = NO_TOKEN;
        for (; next < range.end && keys[next].text.length == (size_t)range.depth; next++)
            id = id == NO_TOKEN ? keys[next].id : vocab_find(vocab, keys[next].text);
        trie->nodes[node] = (trie_node){count, id};
        while (next < range.end) {
            int32_t start = next;
            char label = keys[start].text.bytes[range.depth];
            while (next < range.end && keys[next].text.bytes[range.depth] == label) next++;
            trie->labels[count] = label;
            ranges[count++] = (key_range){start, next, range.depth + 1};
        }
    }
    trie->nodes[count].first_child = count;
}

static pli_status build_from_keys(token_trie *trie, const token_vocab *vocab, trie_key *keys,
                                  arena *memory) {
    int32_t count = 0;
    for (int32_t id = 0; id < vocab->id_count; id++) {
        if (vocab->texts[id].length > MAX_SEARCHED_BYTES)
            return FAIL(PLI_ERROR_UNSUPPORTED, "token %d is longer than %d bytes", id,
                        MAX_SEARCHED_BYTES);
        if (vocab->texts[id].length) keys[count++] = (trie_key){vocab->texts[id], id};
    }
    qsort(keys, (size_t)count, sizeof *keys, compare_keys);
    size_t node_count = 1;
    for (int32_t i = 0; i < count; i++)
        node_count += keys[i].text.length - (i ? shared_length(keys[i - 1].text, keys[i].text) : 0);
    trie->nodes = ARENA_NEW(memory, trie_node, node_count + 1);
    trie->labels = ARENA_NEW(memory, char, node_count);
    key_range *ranges = trie->nodes && trie->labels ? mem_zeroed(node_count, sizeof *ranges) : NULL;
    if (!ranges) return PLI_ERROR_MEMORY;
    ranges[TRIE_ROOT].end = count;
    link_nodes(trie, vocab, keys, ranges);
    mem_free(ranges);
    return PLI_OK;
}

pli_status trie_build(token_trie *trie, const token_vocab *vocab, arena *memory) {
    trie_key *keys = mem_zeroed((size_t)vocab->id_count, sizeof *keys);
    pli_status status = keys ? build_from_keys(trie, vocab, keys, memory) : PLI_ERROR_MEMORY;
    mem_free(keys);
    return status;
}
