/* Running a draft model for all the sequences at once, on the threads of the model that it serves.
 */
#include "lm/generate/draft_model.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

pli_status draft_model_start(draft_model *self, pli_model *model, const pli_model *target) {
    if (model == target)
        return FAIL(PLI_ERROR_ARGUMENT, "the draft model cannot be the model itself");
    TRY(model_check_idle(model, "draft_model"));
    TRY(model_check_language_model(model));
    /* Models of one family pad the same vocabulary to different sizes. */
    int ours = model->config.vocabulary, theirs = target->config.vocabulary;
    if (abs(ours - theirs) > theirs / 100)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the draft model has %d tokens and the model has %d, but they must have the "
                    "same tokenizer",
                    ours, theirs);
    TRY(pli_model_prepare(model));
    *self = (draft_model){.model = model, .rows.cache = model->cache};
    model->busy = true;
    return PLI_OK;
}

void draft_model_end(draft_model *self) {
    if (!self->model) return;
    row_pool_free(&self->rows);
    mem_free(self->tasks);
    mem_free(self->parts);
    self->model->busy = false;
}

void draft_model_forget(draft_model *self, draft_state *state) {
    row_pool_give_back(&self->rows, &state->row, state->has_row);
    state->has_row = false;
}

/* Plans the tokens that a sequence's row lacks, within the budget. If that is all of them, their
 * logits give the first guess. */
static pli_status plan_catching_up(draft_model *self, draft_task task, size_t *count,
                                   size_t *budget) {
    draft_state *state = &task.request->drafting;
    const pli_tokens *row = task.request->base.rows;
    if (row->count + task.wanted > (size_t)self->model->config.positions) return PLI_OK;
    if (!mem_reserve(&self->tasks, &self->task_capacity, *count + 1, sizeof *self->tasks) ||
        !mem_reserve(&self->parts, &self->part_capacity, *count + 1, sizeof *self->parts))
        return PLI_ERROR_MEMORY;
    if (!state->has_row) TRY(row_pool_take(&self->rows, &state->row, 1));
    state->has_row = true;
    size_t cached = (size_t)pli_kv_cache_length(self->rows.cache, state->row);
    size_t tokens = smaller(row->count - cached, *budget);
    if (tokens == 0 || model_check_ids(self->model, row->ids + cached, tokens) != PLI_OK)
        return PLI_OK;
    *budget -= tokens;
    self->tasks[*count] = task;
    self->parts[(*count)++] = (step_row){.cache_row = state->row,
                                         .ids = row->ids + cached,
                                         .count = tokens,
                                         .record_length = row->count,
                                         .logit_count = cached + tokens == row->count};
    return PLI_OK;
}

/* Adds a guess to a job's draft. While it is chosen, the job's row has the earlier ones. */
static bool add_guess(const draft_model *self, request_job *request, token_sampler *sampler,
                      const float *logits) {
    batch_job *job = &request->base;
    int known = self->model->config.vocabulary;
    for (int id = 0; id < sampler->vocabulary; id++)
        sampler->logprobs[id] = id < known ? logits[id] : -INFINITY;
    int32_t *guess = &job->draft[1 + job->draft_count];
    size_t length = job->rows->count;
    bool guessed = pli_tokens_append(job->rows, job->draft + 1, job->draft_count) == PLI_OK &&
                   request_guess(request, sampler, sampler->logprobs, guess) == PLI_OK;
    job->rows->count = length;
    request->drafting.guess_count = job->draft_count += guessed;
    return guessed;
}

/* Takes a task's next guess, and plans to run it if more are wanted. */
static bool continue_task(draft_model *self, draft_task *task, token_sampler *sampler,
                          const float *logits, step_row *part) {
    const batch_job *job = &task->request->base;
    if (!add_guess(self, task->request, sampler, logits) || job->draft_count == task->wanted)
        return false;
    int fork = task->fork;
    if (fork < 0 && row_pool_fork(&self->rows, part->cache_row, &fork) != PLI_OK) return false;
    task->fork = part->cache_row = fork;
    part->ids = &job->draft[job->draft_count];
    part->count = 1;
    return true;
}

static void end_task(draft_model *self, const draft_task *task) {
    row_pool_give_back(&self->rows, &task->fork, task->fork >= 0);
}

/* One call of the draft model. The tasks that go on are moved to the front, and counted. */
static pli_status run_tasks(draft_model *self, const scheduler *batch, token_sampler *sampler,
                            size_t *count) {
    step_results results;
    TRY(step_run_hosted(self->model, self->model->weights.store, batch->model, self->parts, *count,
                        &results));
    const float *logits = results.logits.data;
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        draft_task task = self->tasks[i];
        step_row part = self->parts[i];
        if (part.logit_count && continue_task(self, &task, sampler, logits, &part)) {
            self->tasks[kept] = task;
            self->parts[kept++] = part;
        } else {
            end_task(self, &task);
        }
        if (part.logit_count) logits += self->model->config.vocabulary;
    }
    *count = kept;
    step_results_free(&results);
    return PLI_OK;
}

pli_status draft_model_guess(draft_model *self, scheduler *batch, token_sampler *sampler) {
    size_t count = 0, budget = batch_prompt_tokens(batch->limits.chunk);
    pli_status status = PLI_OK;
    for (batch_job *job = batch->decoding.first; job; job = job->links[LIST_STAGE].next) {
        draft_task task = {(request_job *)job, -1, job->draft_count};
        job->draft_count = 0;
        if (task.wanted && status == PLI_OK) status = plan_catching_up(self, task, &count, &budget);
    }
    while (status == PLI_OK && count > 0) status = run_tasks(self, batch, sampler, &count);
    for (size_t i = 0; i < count; i++) end_task(self, &self->tasks[i]);
    return status;
}
