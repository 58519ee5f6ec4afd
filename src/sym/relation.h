/* What an entry check can ask of two sizes. */
#ifndef PLIANT_SYM_RELATION_H
#define PLIANT_SYM_RELATION_H

#include "base/scalar.h"

#include <stdbool.h>

typedef enum { RELATION_EQ, RELATION_NE, RELATION_LE, RELATION_MULTIPLE, RELATION_COUNT } relation;

static inline const char *relation_name(relation kind) {
    static const char *const names[RELATION_COUNT] = {"==", "!=", "<=", "multiple_of"};
    return names[kind];
}

static inline bool relation_holds(relation kind, int64_t left, int64_t right) {
    switch (kind) {
    case RELATION_EQ: return left == right;
    case RELATION_NE: return left != right;
    case RELATION_LE: return left <= right;
    default: return right != 0 && int_mod(left, right) == 0;
    }
}

#endif
