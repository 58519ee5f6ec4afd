/* The memory that the bodies of all open requests may take, from their first bytes until they are
 * answered. Parsed JSON may take 80 times its text, so a body is charged for its values too. */
#ifndef PLIANT_LM_SERVE_BODY_BUDGET_H
#define PLIANT_LM_SERVE_BODY_BUDGET_H

#include "lm/common/span.h"

#include <stdatomic.h>

enum {
    BODY_BUDGET_FACTOR = 32, /* the budget, in longest bodies */
    /* Each body has this much outside the budget, so that large ones cannot shut out the small. */
    BODY_ALLOWANCE_BYTES = 256 << 10,
};

typedef struct {
    size_t longest; /* the most bytes of one body */
    _Atomic size_t charged;
} body_budget;

/* Of one body. Starts as {0}. */
typedef struct {
    size_t length, cost, charged;
    bool in_string, is_escaped;
} body_account;

typedef enum {
    BODY_FITS,
    BODY_TOO_LONG,
    BODY_TOO_COSTLY, /* even alone */
    BODY_MUST_WAIT,
} body_verdict;

/* What the length alone says. It charges nothing, since a client may never send those bytes. */
body_verdict body_budget_foresee(const body_budget *budget, unsigned long long length);

/* Charges for the next part of a body. After a refusal, the account can only be refunded. */
body_verdict body_budget_charge(body_budget *budget, body_account *account, span part);

/* It may be called again. */
void body_budget_refund(body_budget *budget, body_account *account);

#endif
