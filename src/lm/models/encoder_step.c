/* Building an encoder's graph, and laying rows out as its flat arguments. */
#include "lm/models/encoder_step.h"

#include "base/memory.h"
#include "lm/models/arithmetic.h"
#include "lm/network/heads.h"
#include "lm/network/sentence.h"

enum { IDS, TYPES, OFFSETS, PROMPT_LENGTHS, INPUTS };

static const struct {
    const char *name, *type;
} inputs[INPUTS] = {
    [IDS] = {"ids", "i64[tokens]"},
    [TYPES] = {"token_type_ids", "i64[tokens]"},
    [OFFSETS] = {"offsets", "i64[rows+1]"},
    [PROMPT_LENGTHS] = {"prompt_lengths", "i64[rows]"},
};

encoder_head encoder_usual_head(const pli_model *model) {
    const sentence_config *sentence = &model->sentence;
    bool lists_pooling = sentence->kind != SAVED_PLAIN && sentence->pooling.count > 0;
    return model->config.task == TASK_CLASSIFIER && !lists_pooling ? HEAD_CLASSIFIER : HEAD_POOLING;
}

static pli_value *score_by_token(const network *net, const sentence_config *sentence) {
    pli_value *one = pli_int(net->graph, 1);
    pli_value *lasts = pli_sub(pli_slice(net->offsets, 0, one, NULL, 1), one);
    pli_value *logits = head_logits(net, trunk_layers(net, lasts));
    pli_value *score = columns_of(logits, sentence->true_token, 1);
    if (sentence->false_token < 0) return score;
    return pli_sub(score, columns_of(logits, sentence->false_token, 1));
}

void encoder_step_build_graph(pli_graph *graph, pli_model *model, encoder_head head) {
    pli_value *in[INPUTS];
    pli_symbol(graph, "rows", 0, INT32_MAX, 1);
    for (int i = 0; i < INPUTS; i++) in[i] = pli_input(graph, inputs[i].name, inputs[i].type);
    network net = model_network(model, graph);
    net.types = in[TYPES];
    network_start(&net, PLI_KV_UNCACHED, in[IDS], in[OFFSETS]);
    const sentence_config *sentence = &model->sentence;
    pli_value *values = head == HEAD_POOLING ? sentence_embed(&net, sentence, in[PROMPT_LENGTHS])
                        : sentence->scores_by_token ? score_by_token(&net, sentence)
                                                    : head_classify(&net);
    bool gives_scores = head == HEAD_CLASSIFIER || sentence->kind == SAVED_AS_CROSS_ENCODER;
    pli_value *scores = gives_scores ? values : columns_of(values, 0, 0);
    pli_output(graph, head == HEAD_CLASSIFIER ? "logits" : "embeddings", values);
    pli_output(graph, "scores",
               sentence->score_activation ? sentence->score_activation(scores) : scores);
}

pli_status encoder_step_prepare(pli_model *model, encoder_head head) {
    pli_program **program = &model->encoder_programs[head];
    if (!*program) {
        TRY(held_error_raise(&model->sentence.unusable));
        TRY(arithmetic_apply(model));
        pli_graph *graph = pli_graph_new();
        if (!graph) return pli_last_status();
        encoder_step_build_graph(graph, model, head);
        *program = pli_compile(graph, &model->compile);
        pli_graph_free(graph);
    }
    return *program ? pli_prepare(model->runner, *program) : pli_last_status();
}

pli_status encoder_step_run(const pli_model *model, pli_runner *runner, encoder_head head,
                            const encoder_row *rows, size_t row_count, encoder_results *results) {
    size_t room = row_count + 1; /* enough for any argument */
    for (size_t r = 0; r < row_count; r++) room += rows[r].ids.count;
    int64_t *block = mem_zeroed(room, INPUTS * sizeof *block), *items[INPUTS], tokens = 0;
    if (!block) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < INPUTS; i++) items[i] = block + i * room;
    for (size_t r = 0; r < row_count; r++) {
        const encoder_row *row = &rows[r];
        for (size_t i = 0; i < row->ids.count; i++, tokens++) {
            items[IDS][tokens] = row->ids.ids[i];
            if (row->types.count) items[TYPES][tokens] = row->types.ids[i];
        }
        items[OFFSETS][r + 1] = tokens;
        items[PROMPT_LENGTHS][r] = (int64_t)row->prompt_length;
    }

    int64_t sizes[INPUTS] = {tokens, tokens, (int64_t)row_count + 1, (int64_t)row_count};
    pli_tensor in[INPUTS], out[2];
    for (int i = 0; i < INPUTS; i++) in[i] = (pli_tensor){items[i], PLI_I64, 1, &sizes[i], NULL};
    pli_status status =
        pli_run(runner, model->encoder_programs[head], INPUTS, in, COUNT_OF(out), out);
    if (status == PLI_OK) *results = (encoder_results){.values = out[0], .scores = out[1]};
    mem_free(block);
    return status;
}
