/* Compiles, speed and memory, as JSON or for a person. */
#include "summary.h"

#include "console.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

static double rate(int64_t tokens, double seconds) {
    return seconds > 0 ? (double)tokens / seconds : 0;
}

static void begin_json(int64_t records, int64_t tokens, double seconds) {
    printf("{\"summary\":{\"records\":%" PRId64 ",\"compiles\":%" PRId64
           ",\"compile_seconds\":%.9g,\"tokens\":%" PRId64 ",\"tokens_per_second\":%.9g",
           records, pli_compile_count(), pli_compile_seconds(), tokens, rate(tokens, seconds));
}

static void print_phase(const char *name, int64_t tokens, double seconds) {
    printf(",\"%s_tokens\":%" PRId64 ",\"%s_tokens_per_second\":%.9g", name, tokens, name,
           rate(tokens, seconds));
}

void summary_print_json(int64_t records, int64_t tokens, double seconds) {
    begin_json(records, tokens, seconds);
    puts("}}");
}

static void end_json(const char *isa, const char *compute, int64_t state_bytes,
                     int64_t scratch_bytes) {
    printf(",\"isa\":\"%s\",\"compute\":\"%s\"", isa, compute);
    printf(",\"state_bytes\":%" PRId64 ",\"scratch_bytes\":%" PRId64 "}}\n", state_bytes,
           scratch_bytes);
}

static void say_summary(const char *verb, int64_t tokens, double seconds, const char *more) {
    int64_t compiles = pli_compile_count();
    console_say("%" PRId64 " compile%s in %.1f s; %s %" PRId64 " tokens at %.1f/s%s", compiles,
                compiles == 1 ? "" : "s", pli_compile_seconds(), verb, tokens,
                rate(tokens, seconds), more);
}

static void say_throughput(const pli_throughput *work, bool decoding) {
    char decode[192] = "";
    if (decoding)
        snprintf(decode, sizeof decode, "; decode %" PRId64 " tokens at %.1f/s",
                 work->decode_tokens, rate(work->decode_tokens, work->decode_seconds));
    if (work->draft_tokens)
        snprintf(decode + strlen(decode), sizeof decode - strlen(decode),
                 "; accepted %" PRId64 " of %" PRId64 " draft tokens", work->accepted_tokens,
                 work->draft_tokens);
    say_summary(decoding ? "prefill" : "scored", work->prefill_tokens, work->prefill_seconds,
                decode);
}

static void print_loss(const char *name, double loss) {
    printf(",\"%s\":", name);
    console_print_json_float((float)loss);
}

static pli_status summarize(const pli_model *model, const pli_throughput *work, bool decoding,
                            const uint64_t *seed, const pli_evaluation *total, bool json) {
    if (!json) {
        say_throughput(work, decoding);
        return PLI_OK;
    }
    pli_model_info info = {.size = sizeof info};
    pli_status status = pli_model_get_info(model, &info);
    if (status != PLI_OK) return status;
    begin_json(work->records, work->prefill_tokens + work->decode_tokens,
               work->prefill_seconds + work->decode_seconds);
    print_phase("prefill", work->prefill_tokens, work->prefill_seconds);
    if (decoding) {
        print_phase("decode", work->decode_tokens, work->decode_seconds);
        printf(",\"draft_tokens\":%" PRId64 ",\"accepted_tokens\":%" PRId64, work->draft_tokens,
               work->accepted_tokens);
    }
    if (seed) printf(",\"seed\":%" PRIu64, *seed);
    if (total) {
        printf(",\"targets\":%" PRId64, total->targets);
        print_loss("loss", total->loss);
        print_loss("perplexity", total->perplexity);
    }
    end_json(info.isa, info.compute, info.weight_bytes + info.cache_bytes, info.scratch_bytes);
    return PLI_OK;
}

pli_status summary_print_scoring(const pli_model *model, const pli_throughput *work, bool json) {
    return summarize(model, work, false, NULL, NULL, json);
}

pli_status summary_print_encoding(const pli_model *model, const pli_throughput *work, bool json) {
    if (json) return summary_print_scoring(model, work, true);
    say_summary("encoded", work->prefill_tokens, work->prefill_seconds, "");
    return PLI_OK;
}

pli_status summary_print_evaluation(const pli_model *model, const pli_throughput *work,
                                    const pli_evaluation *total, bool json) {
    return summarize(model, work, false, NULL, total, json);
}

pli_status summary_print_generation(const pli_model *model, const pli_throughput *work,
                                    const generation_output *output) {
    return summarize(model, work, true, output->sampled ? &output->seed : NULL, NULL,
                     output->given->json);
}

void summary_print_training(const pli_train_summary *run, bool evaluated, bool json) {
    if (!json) {
        char ranks[32] = "";
        if (run->ranks > 1) snprintf(ranks, sizeof ranks, ", on %d ranks", run->ranks);
        say_summary("trained on", run->tokens, run->seconds, ranks);
        return;
    }
    begin_json(run->records, run->tokens, run->seconds);
    printf(",\"steps\":%" PRId64 ",\"skipped_steps\":%" PRId64 ",\"distinct_lengths\":%" PRId64
           ",\"padding_share\":%.9g,\"trained_parameters\":%" PRId64,
           run->steps, run->skipped_steps, run->distinct_lengths, run->padding_share,
           run->trained_parameters);
    printf(",\"ranks\":%d,\"optimizer_bytes\":%" PRId64, run->ranks, run->optimizer_bytes);
    if (evaluated) print_loss("initial_eval_loss", run->initial_eval_loss);
    if (evaluated) print_loss("eval_loss", run->eval_loss);
    if (!isnan(run->initial_eval_accuracy)) {
        print_loss("initial_eval_accuracy", run->initial_eval_accuracy);
        print_loss("eval_accuracy", run->eval_accuracy);
    }
    end_json(run->isa, run->compute, run->state_bytes, run->scratch_bytes);
}
