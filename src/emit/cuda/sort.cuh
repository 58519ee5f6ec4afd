/* A stable argsort of each row, by merge sort. Elements first become unsigned keys in the same
 * order. Each launch then merges pairs of sorted runs: an element finds its new position by a
 * binary search of the other run. */

DEVICE uint64_t key_of(const void *values, int dtype, int64_t index) {
    const uint64_t sign = (uint64_t)1 << 63;
    if (dtype == OF_BOOL) return ((const uint8_t *)values)[index] != 0;
    if (dtype == OF_U8) return ((const uint8_t *)values)[index];
    if (dtype == OF_U16) return ((const uint16_t *)values)[index];
    if (dtype == OF_U32) return ((const uint32_t *)values)[index];
    if (dtype == OF_U64) return ((const uint64_t *)values)[index];
    if (dtype == OF_I8) return (uint64_t)(int64_t)((const int8_t *)values)[index] ^ sign;
    if (dtype == OF_I16) return (uint64_t)(int64_t)((const int16_t *)values)[index] ^ sign;
    if (dtype == OF_I32) return (uint64_t)(int64_t)((const int32_t *)values)[index] ^ sign;
    if (dtype == OF_I64) return (uint64_t)((const int64_t *)values)[index] ^ sign;
    const double x =
        dtype == OF_F64 ? ((const double *)values)[index] : load_real(values, dtype, index);
    if (x != x) return ~(uint64_t)0;
    return x == 0 ? sign : x < 0 ? ~f64_bits(x) : f64_bits(x) | sign;
}

KERNEL(make_keys, sort_arguments, BLOCK_THREADS) {
    FOR_EACH_THREAD (i, a->count) {
        const int64_t position = i % a->length;
        const uint64_t key =
            key_of(a->values, (int)a->dtype, i / a->length * a->row_stride + position * a->stride);
        a->new_keys[i] = a->descending ? ~key : key;
        a->new_indices[i] = position;
    }
}

KERNEL(merge_runs, sort_arguments, BLOCK_THREADS) {
    const int64_t run = a->run;
    FOR_EACH_THREAD (i, a->count) {
        const int64_t position = i % a->length, own = position & -run, other = own ^ run;
        const uint64_t *keys = a->keys + (i - position), key = keys[position];
        int64_t low = other, high = int_min(other + run, a->length);
        while (low < high) {
            const int64_t middle = (low + high) / 2;
            if (keys[middle] < key || (keys[middle] == key && other < own))
                low = middle + 1;
            else
                high = middle;
        }
        const int64_t to = i - own + int_min(own, other) + (low - other);
        a->new_keys[to] = key;
        a->new_indices[to] = a->indices[i];
    }
}
