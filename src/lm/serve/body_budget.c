/* Estimating what a body will take, from its punctuation, before any of it is parsed. */
#include "lm/serve/body_budget.h"

/* The last four bound what jansson allocates on a 64-bit machine, malloc's own share included. */
enum {
    BYTE_COST = 4, /* as received, as parsed, in a prompt, and as tokens */
    OBJECT_COST = 288,
    LIST_COST = 176,
    STRING_COST = 96, /* a key too */
    ITEM_COST = 48,   /* a number, and its place in a list */
};

static size_t cost_of(body_account *account, char byte) {
    if (account->in_string) {
        account->in_string = account->is_escaped || byte != '"';
        account->is_escaped = !account->is_escaped && byte == '\\';
        return 0;
    }
    account->in_string = byte == '"';
    switch (byte) {
    case '{': return OBJECT_COST;
    case '[': return LIST_COST;
    case '"': return STRING_COST;
    case ',': return ITEM_COST;
    default: return 0;
    }
}

static size_t beyond_allowance(size_t cost) {
    return cost > BODY_ALLOWANCE_BYTES ? cost - BODY_ALLOWANCE_BYTES : 0;
}

static size_t room_of(const body_budget *budget) { return BODY_BUDGET_FACTOR * budget->longest; }

body_verdict body_budget_foresee(const body_budget *budget, unsigned long long length) {
    if (length > budget->longest) return BODY_TOO_LONG;
    size_t least = beyond_allowance(BYTE_COST * length);
    return least > room_of(budget) - budget->charged ? BODY_MUST_WAIT : BODY_FITS;
}

body_verdict body_budget_charge(body_budget *budget, body_account *account, span part) {
    if (part.length > budget->longest - account->length) return BODY_TOO_LONG;
    account->length += part.length;
    for (size_t i = 0; i < part.length; i++)
        account->cost += BYTE_COST + cost_of(account, part.bytes[i]);
    size_t due = beyond_allowance(account->cost), more = due - account->charged;
    if (due > room_of(budget)) return BODY_TOO_COSTLY;
    size_t charged = budget->charged;
    do {
        if (more > room_of(budget) - charged) return BODY_MUST_WAIT;
    } while (!atomic_compare_exchange_weak(&budget->charged, &charged, charged + more));
    account->charged = due;
    return BODY_FITS;
}

void body_budget_refund(body_budget *budget, body_account *account) {
    budget->charged -= account->charged;
    account->charged = 0;
}
