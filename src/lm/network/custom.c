/* The user's function stands for the embedding and all layers of a family that has no layers of its
 * own, so the heads, the weight table and everything above them need not know of it. */
#include "lm/network/custom.h"

#include "base/error.h"
#include "base/options.h"
#include "lm/network/trunk.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define DROPOUT_KEY "pliant_dropout"

enum { MOST_NAME_BYTES = 72 };

typedef struct {
    pli_model_definition definition;
    model_family family;
    family_modules modules;
} custom_family;

typedef struct {
    pli_model_step step; /* first, so that its address is that of the whole */
    const network *net;
    int64_t *dropouts; /* so far */
} step_in_progress;

/* ---- Calling the user ---- */

enum { ANY_WIDTH = 0, FIRST_DROPOUT_OF_HEAD = 1 << 20 };

static bool has_shape(pli_value *y, pli_value *x, int64_t width) {
    int64_t found;
    if (pli_rank(y) != 2 || !pli_constant_size(pli_dim(y, 1), &found)) return false;
    if (width != ANY_WIDTH && found != width) return false;
    pli_require(pli_eq(pli_dim(y, 0), pli_dim(x, 0)), "the model gives a result for each token");
    return true;
}

static pli_value *call_user(const network *net, bool is_head, pli_value *x) {
    const pli_model_definition *own = custom_definition(net->config);
    step_in_progress call = {{net->graph, net->ids, net->positions, net->offsets, net->kv},
                             net,
                             &(int64_t){is_head ? FIRST_DROPOUT_OF_HEAD : 0}};
    pli_value *y =
        x ? (is_head ? own->logits : own->forward)(&call.step, x, own->forward_context) : NULL;
    if (pli_graph_status(net->graph) != PLI_OK) return NULL;
    bool gives_logits = is_head || !(own->head || own->logits);
    int width = gives_logits ? own->vocabulary : own->head ? own->width : ANY_WIDTH;
    if (y && pli_graph_of(y) == net->graph && has_shape(y, x, width)) return pli_cast(y, PLI_F32);
    if (width == ANY_WIDTH)
        return pli_graph_fail(net->graph,
                              "the model's forward function must give [tokens, a constant]");
    return pli_graph_fail(net->graph, "the model's %s function must give [tokens, %d]: %s",
                          is_head ? "logits" : "forward", width,
                          gives_logits ? "the logits" : "the head's input");
}

static pli_value *run_forward(const network *net) {
    return call_user(net, false, trunk_embed(net));
}

static pli_value *run_logits(const network *net, pli_value *hidden) {
    return call_user(net, true, hidden);
}

/* ---- What the user calls ---- */

static bool is_name(const char *name) {
    return name && *name && strlen(name) <= MOST_NAME_BYTES && !strpbrk(name, ", /");
}

/* The step's network, or NULL after an error. */
static const network *enter(const pli_model_step *step, const char *name, int rank,
                            const int64_t *shape) {
    if (!step) {
        pli_fail(PLI_ERROR_ARGUMENT, "the model's step is NULL");
        return NULL;
    }
    if (!is_name(name))
        pli_graph_fail(step->graph,
                       "a weight's name needs 1 to %d bytes, with no comma, space or slash, and "
                       "this is \"%.100s\"",
                       MOST_NAME_BYTES, name ? name : "");
    else if (rank < 1 || rank > WEIGHT_MAX_RANK || !shape)
        pli_graph_fail(step->graph, "%s: a weight has 1 to %d axes, not %d", name, WEIGHT_MAX_RANK,
                       rank);
    else
        for (int axis = 0; axis < rank; axis++)
            if (shape[axis] < 1)
                pli_graph_fail(step->graph, "%s: a size is %" PRId64, name, shape[axis]);
    return pli_graph_status(step->graph) == PLI_OK ? ((const step_in_progress *)step)->net : NULL;
}

pli_value *pli_model_linear(const pli_model_step *step, const char *module, pli_value *x,
                            int64_t out, bool bias) {
    const network *net = enter(step, module, 1, &out);
    if (!net || !x) return NULL;
    int64_t in;
    if (pli_rank(x) < 2 || !pli_constant_size(pli_dim(x, -1), &in) || in < 1)
        return pli_graph_fail(net->graph, "%s: expected x [tokens, ..., in], with a constant `in`",
                              module);
    return network_linear(net, NO_LAYER, module, WEIGHT_LINEAR, x, out, bias);
}

pli_value *pli_model_look_up(const pli_model_step *step, const char *module, int64_t rows,
                             int64_t width, pli_value *indices) {
    const network *net = enter(step, module, 2, (int64_t[]){rows, width});
    if (!net) return NULL;
    weight_spec table = network_describe(net, NO_LAYER, module, WEIGHT_POSITIONS, rows, width);
    return network_look_up(net, table, indices, -1);
}

pli_value *pli_model_parameter(const pli_model_step *step, const char *name, int rank,
                               const int64_t *shape, pli_start start) {
    static const weight_role roles[] = {[PLI_START_RANDOM] = WEIGHT_PARAMETER,
                                        [PLI_START_ONES] = WEIGHT_GAIN,
                                        [PLI_START_ZEROS] = WEIGHT_BIAS};
    const network *net = enter(step, name, rank, shape);
    if (!net) return NULL;
    if ((unsigned)start > PLI_START_ZEROS)
        return pli_graph_fail(net->graph, "%s: %d is not a pli_start", name, (int)start);
    weight_spec weight = {.role = roles[start], .layer = NO_LAYER, .rank = rank};
    const char *dot = strrchr(name, '.');
    snprintf(weight.name, sizeof weight.name, "%s", name);
    snprintf(weight.module, sizeof weight.module, "%.*s",
             (int)(dot ? (size_t)(dot - name) : strlen(name)), name);
    memcpy(weight.shape, shape, (size_t)rank * sizeof *shape);
    return pli_cast(network_declare(net, weight), PLI_F32);
}

pli_value *pli_model_dropout(const pli_model_step *step, pli_value *x) {
    const network *net = enter(step, "dropout", 1, &(int64_t){1});
    if (!net) return NULL;
    return network_drop(net, DROP_WITHIN_MLP, ++*((const step_in_progress *)step)->dropouts, x);
}

/* ---- The configuration ---- */

static pli_status check_definition(const pli_model_definition *own) {
    const char *fault = NULL;
    if (!own->forward) fault = "forward is NULL";
    if (own->vocabulary < 1 || own->width < 1 || own->context < 1)
        fault = "vocabulary, width and context must be above 0";
    if (!is_name(own->embedding) || (own->head && !is_name(own->head)))
        fault = "embedding and head need names of 1 to 72 bytes, with no comma, space or slash";
    else if (own->head && strcmp(own->head, own->embedding) == 0)
        fault = "head needs a name of its own; set `tied` to share the embedding's weight";
    if (own->head && own->logits) fault = "give head or logits, and not both";
    if (own->tied && !own->head) fault = "tied needs a head";
    if (own->eos.set && (own->eos.value < 0 || own->eos.value >= own->vocabulary))
        fault = "eos must be a token of the vocabulary";
    if (!(own->dropout >= 0 && own->dropout < 1)) fault = "dropout must be from 0 to below 1";
    return fault ? FAIL(PLI_ERROR_ARGUMENT, "pli_model_definition: %s", fault) : PLI_OK;
}

pli_status custom_config_make(model_config *config, const pli_model_definition *given,
                              arena *memory) {
    static const family_keys keys = {.positions = "the definition's context"};
    custom_family *custom = ARENA_NEW(memory, custom_family, 1);
    if (!custom) return PLI_ERROR_MEMORY;
    pli_model_definition *own = &custom->definition;
    TRY(options_read(own, sizeof *own, given, "pli_model_definition"));
    TRY(check_definition(own));
    bool has_head = own->head != NULL;
    own->embedding = arena_string(memory, own->embedding);
    own->head = has_head ? arena_string(memory, own->head) : NULL;
    if (!own->embedding || (has_head && !own->head)) return PLI_ERROR_MEMORY;
    custom->modules =
        (family_modules){.base = "", .token_embedding = own->embedding, .head = own->head};
    custom->family = (model_family){.model_type = "custom",
                                    .modules = &custom->modules,
                                    .keys = &keys,
                                    .embed = run_forward,
                                    .logits = own->logits ? run_logits : NULL};
    *config = (model_config){.family = &custom->family,
                             .memory = memory,
                             .vocabulary = own->vocabulary,
                             .positions = own->context,
                             .width = own->width,
                             .padding_id = -1,
                             .tied = own->tied,
                             .embedding_scale = 1,
                             .logit_scale = 1,
                             .dropout[DROP_WITHIN_MLP] = {DROPOUT_KEY, own->dropout},
                             .own = custom};
    return PLI_OK;
}

const pli_model_definition *custom_definition(const model_config *config) {
    return config->family && config->family->embed == run_forward
               ? &((const custom_family *)config->own)->definition
               : NULL;
}
