/* Copies, fills and range checks. They are kernels so that the status word can cancel them. */

KERNEL(copy_bytes, copy_arguments, BLOCK_THREADS) {
    const copy_arguments c = *a;
    const int64_t vectors = ((uint64_t)c.to | (uint64_t)c.from) % 16 ? 0 : c.bytes / 16;
    const int32_t low = (int32_t)c.word, high = (int32_t)(c.word >> 32);
    FOR_EACH_THREAD (i, vectors) {
        four_int32_t value = {{low, high, low, high}};
        if (c.from) value = ((const four_int32_t *)c.from)[i];
        ((four_int32_t *)c.to)[i] = value;
    }
    FOR_EACH_THREAD (i, c.bytes - 16 * vectors) {
        const int64_t at = 16 * vectors + i;
        ((uint8_t *)c.to)[at] =
            c.from ? ((const uint8_t *)c.from)[at] : (uint8_t)(c.word >> (at % 8 * 8));
    }
}

KERNEL(gather_elements, gather_arguments, BLOCK_THREADS) {
    const int64_t bytes = a->element_bytes;
    FOR_EACH_THREAD (i, a->count) {
        const uint8_t *from = (const uint8_t *)a->from + offset_in(&a->axes, i) * bytes;
        uint8_t *to = (uint8_t *)a->to + i * bytes;
        if (bytes == 4 && (uint64_t)from % 4 == 0)
            *(uint32_t *)to = *(const uint32_t *)from;
        else
            for (int byte = 0; byte < bytes; byte++) to[byte] = from[byte];
    }
}

KERNEL(check_range, check_arguments, BLOCK_THREADS) {
    FOR_EACH_THREAD (i, a->count) {
        const int64_t value =
            a->dtype == OF_I32 ? ((const int32_t *)a->values)[i] : ((const int64_t *)a->values)[i];
        if (value >= a->min && value < a->limit) continue;
        atomicMin(status, a->order + (uint64_t)i);
        return;
    }
}
