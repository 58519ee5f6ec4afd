/* The tokens and targets of each layout of records. tests/peers compares them with TRL's. */
#include "lm/record_fixtures.h"
#include "lm/train/dataset.h"
#include "support/tiny_model.h"

#include <math.h>

static pli_tokenizer *chatty, *bare; /* with a chat template, and with none */

#define LEARN(...) ((reading){.tokenizer = chatty, .purpose = DATA_TO_LEARN, __VA_ARGS__})
#define READ ((reading){.tokenizer = chatty, .purpose = DATA_TO_READ})
#define CONTINUE ((reading){.tokenizer = chatty, .purpose = DATA_TO_CONTINUE})
#define ONE_TURN "<s>U:q<end>\nA:[a<end>\n]"

TEST(a_text_has_one_bos_and_one_eos) {
    static const record_case cases[] = {
        {"{'text': 'ab'}", "<s>[ ab</s>]"},
        {"{'text': 'ab</s>'}", "<s>[ ab</s>]"},
        {"{'text': '<s>ab'}", "<s>[ab</s>]"},
        {"{'text': ''}", "<s>[</s>]"},
        {"{'prompt': '<s>a', 'completion': 'b</s>'}", "<s>a[b</s>]"},
        {"{'prompt': 'a</s>', 'completion': ''}", "<s> a</s>[</s>]"},
    };
    ASSERT_CASES(LEARN(), cases);
    assert_reads(READ, "{'text': '<s>ab'}", "<s><s>ab"); /* as the tokenizer alone gives it */
}

TEST(a_tokenizer_that_adds_the_eos_adds_it_once_and_last) {
    const char *folder = folder_with_template(NULL);
    put_text(
        folder, "tokenizer.json",
        "{\"added_tokens\": [{\"id\": 0, \"content\": \"</s>\", \"special\": true}],"
        "\"model\": {\"type\": \"BPE\", \"vocab\": {\"</s>\": 0, \"a\": 1}, \"merges\": []},"
        "\"decoder\": {\"type\": \"Fuse\"}, \"post_processor\": {\"type\": \"TemplateProcessing\","
        "\"single\": [{\"SpecialToken\": {\"id\": \"e\"}}, {\"Sequence\": {\"id\": \"A\"}},"
        "{\"SpecialToken\": {\"id\": \"e\"}}], \"special_tokens\": {\"e\": {\"ids\": [0]}}}}");
    pli_tokenizer *tokenizer = pli_tokenizer_load(folder);
    assert_made(tokenizer);
    assert_reads((reading){.tokenizer = tokenizer, .purpose = DATA_TO_LEARN},
                 "{'text': 'a'} {'text': 'a</s>'} {'text': ''} {'prompt': 'a', 'completion': 'a'}",
                 "</s>[a</s>]|</s>[a</s>]|</s>[</s>]|</s>a[a</s>]");
    pli_tokenizer_free(tokenizer);
}

TEST(a_completion_is_tokenized_with_its_prompt) {
    static const record_case cases[] = {
        {"{'prompt': 'Sky:', 'completion': ' red'}", "<s> Sky:[ red</s>]"},
        {"{'prompt': 'Sky:', 'completion': 'red'}", "<s> Sky:[red</s>]"},
        {"{'prompt': 'Sky: ', 'completion': 'blue'}",
         "<s> Sky:[ blue</s>]"}, /* " b" is one token. */
        {"{'prompt': '', 'completion': 'a'}", "<s>[ a</s>]"},
        {"{'prompt': 'n=', 'completion': 42}", "<s> n=[42</s>]"},
        {"{'prompt': 7, 'completion': -0.1}", "<s> 7[-0.1</s>]"},
        {"{'prompt': 'n=', 'completion': 12345678901234567890}",
         "<s> n=[12345678901234567890</s>]"},
        {"{'prompt': 'n=', 'completion': '1', 'text': 'Say n=1.'}", "<s> n=[1</s>]"},
        {"{'prompt': 'q', 'completion': true}", "!\"completion\" must be a string, not true"},
        {"{'prompt': 'q', 'response': 'a'}", "!no \"completion\" to learn"},
    };
    ASSERT_CASES(LEARN(), cases);
    assert_reads(READ, cases[1].record, "<s> Sky:red");
    assert_reads(CONTINUE, cases[2].record, "<s> Sky: ");
}

/* The ids from 70 are the letters. */
#define IDS(rest) "{'input_ids': [70, 71, 72, 73], " rest "}"

TEST(masks_choose_the_targets) {
    static const record_case cases[] = {
        {IDS("'labels': [-100, -100, 72, -100]"), "ab[c]d"},
        {IDS("'labels': [0, 71, 72, 73], 'text': 'other'"), "a[bcd]"},
        {IDS("'labels': [70, 71, 72, 73], 'attention_mask': [0, 1, 1, 0]"), "b[c]"},
        {IDS("'attention_mask': [0, 0, 0, 0]"), ""},
        {IDS("'completion_mask': [0, 0, 1, 1], 'assistant_masks': [0, 1, 1, 0]"), "ab[c]d"},
        {IDS("'loss_mask': [false, true, 0.0, 1.0]"), "a[b]c[d]"},
        {IDS("'label': [-100, -100, 72, -100]"), "ab[c]d"},
        {IDS("'assistant_tokens_mask': [0, 0, 1, 0], 'mask': [1, 1, 0, 1]"), "ab[c]d"},
        {IDS("'label': 0, 'special_tokens_mask': [1, 0, 0, 0]"), "a[bcd]"},
        {IDS("'target_mask': [0, 0, 1, 0]"), "!target_mask is a list"},
        {IDS("'prompt_length': 2"), "!prompt_length is 2"},
        {IDS("'seq_lengths': [2, 2]"), "a[b]|c[d]"},
        {IDS("'position_ids': [0, 0, 1, 2], 'labels': [-100, -100, -100, 73]"), "a|bc[d]"},
        {IDS("'attention_mask': [1, 2, 2, 0]"), "a|b[c]"},
        {IDS("'labels': [71, 72, 73, -100]"), "!\"labels\" has 72 at index 1"},
        {IDS("'labels': [-1, -1, 72, 73]"), "!\"labels\" has -1"},
        {IDS("'labels': [72, 73]"), "!\"labels\" has 2 items, but \"input_ids\" has 4"},
        {IDS("'labels': 1"), "!\"labels\" must be a list"},
        {IDS("'loss_mask': [0, 0.5, 1, 1]"), "!\"loss_mask\" has 0.5"},
        {IDS("'loss_mask': [0, 2, 1, 1]"), "!neither 0 nor 1"},
        {IDS("'attention_mask': [1, 0, 1, 1]"), "!\"attention_mask\" has 0 at index 1"},
        {IDS("'position_ids': [0, 1, 5, 6]"), "!\"position_ids\" has 5"},
        {IDS("'seq_lengths': [2, 3]"), "!\"seq_lengths\" adds up to 5"},
        {"{'text': 'a', 'labels': [3], 'label': 0}", "<s>[ a</s>]"},
    };
    ASSERT_CASES(LEARN(), cases);
    assert_reads(LEARN(.columns = "ids=input_ids,loss_mask=mask"), IDS("'mask': [0, 0, 1, 0]"),
                 "ab[c]d");
    assert_reads(LEARN(.file = "a.csv"), "input_ids,labels\n'[70 71\n 72]',[-100 -100   72]\n",
                 "ab[c]");
    assert_reads(LEARN(.file = "a.csv"), "input_ids\n[70 ... 72]\n", "!not valid JSON");
    assert_reads(LEARN(.columns = "ids=input_ids"), cases[0].record, "ab[c]d");
    assert_reads(LEARN(.file = "a.csv"), "input_ids,labels\n70 71 72,'[-100, -100, 72]'\n",
                 "ab[c]");
}

TEST(padding_is_neither_scored_nor_continued) {
    static const record_case cases[] = {
        {IDS("'attention_mask': [0, 1, 1, 0], 'labels': [-100, -100, 5, 5]"), "bc"},
        {IDS("'attention_mask': [0, 0, 1, 1], 'position_ids': [1, 1, 0, 1]"), "cd"},
        {IDS("'seq_lengths': [2, 2]"), "!\"seq_lengths\" packs several sequences"},
    };
    ASSERT_CASES(READ, cases);
    ASSERT_CASES(CONTINUE, cases);
}

TEST(published_layouts_give_the_same_chat) {
    static const char *const records[] = {
        CHAT(ASK "," ANSWER),
        "{'conversations': [{'from': 'human', 'value': 'q', 'weight': null}, {'from': 'gpt', "
        "'value': 'a'}]}",
        "{'conversations': [" ASK "," ANSWER "], 'text': 'q a', 'system': ''}",
        CHAT("{'role': ' Human ', 'content': 'q'}, {'role': 'gpt', 'content': 'a'}"),
        "{'instruction': 'q', 'input': '', 'output': 'a', 'history': []}",
        "{'instruction': 'q', 'context': null, 'response': 'a', 'prompt': '### q'}",
        "{'input': 'q', 'output': 'a'}",
        "{'input': [" ASK "], 'output': 'a'}",
        "{'instruction': 'q', 'output': 'a', 'text': ''}",
        "{'conversations': {'from': ['human', 'gpt'], 'value': ['q', 'a']}}",
        CHAT("{'role': 'prompter', 'content': 'q'}, {'role': 'bot', 'content': 'a'}"),
        "{'messages': [" ASK "," ANSWER "], 'chosen': [" ASK "," ANSWER "], 'rejected': [" ASK "]}",
        "{'prompt': [" ASK "], 'completion': [" ANSWER "], 'label': true}",
        "{'prompt': [" ASK "], 'completion': 'a'}",
        "{'prompt': 'q', 'completion': [" ANSWER "], 'label': 'a class'}",
        "{'prompt': 'q', 'messages': [" ASK "," ANSWER "], 'tools': '', 'images': []}",
        CHAT(ASK "," ANSWER_WITH("'content': [{'type': 'text', 'text': 'a'}], 'tool_calls': null")),
    };
    for (int i = 0; i < COUNT_OF(records); i++) assert_reads(LEARN(), records[i], ONE_TURN);
    assert_reads(LEARN(.file = "a.csv"), "instruction,input,output,image\nq,,a,\n", ONE_TURN);
    assert_reads(LEARN(.file = "a.tsv"), "prompt\tcompletion\n[" ASK "]\t[" ANSWER "]\n", ONE_TURN);
    assert_reads(LEARN(.columns = "instruction=x,output=y"), "{'x': 'q', 'y': 'a', 'text': 'z'}",
                 ONE_TURN);
    assert_reads(LEARN(.columns = "prompt,chosen"),
                 "{'prompt': 'q', 'chosen': [" ASK "," ANSWER "], 'rejected': 'b'}", ONE_TURN);
}

TEST(all_of_an_instruction_is_read) {
    static const record_case cases[] = {
        {"{'instruction': 'i', 'input': 'x', 'context': 'y', 'output': 4}",
         "<s>U:i\nx\ny<end>\nA:[4<end>\n]"},
        {"{'instruction': 'q', 'output': 'a', 'system': 's', 'history': [['b', 'c']]}",
         "<s>S:s<end>\nU:b<end>\nA:[c<end>\n]U:q<end>\nA:[a<end>\n]"},
        {"{'instruction': 'q', 'output': 'a', 'text': 'q: a'}", "<s>[ q: a</s>]"},
        {"{'instruction': 'q', 'output': 'a', 'text': 'z'}", "!both \"text\" and \"instruction\""},
        {"{'instruction': 'q', 'output': 'a', 'response': 'b'}",
         "!both \"output\" and \"response\""},
        {"{'instruction': 'q', 'output': 'a', 'history': ['b']}", "!item 1 of \"history\""},
        {"{'instruction': 'q', 'answer': 'a'}", "!no \"output\" to learn"},
        {"{'system': [{'text': 's'}], 'messages': [" ASK "," ANSWER "]}",
         "<s>S:s<end>\nU:q<end>\nA:[a<end>\n]"},
    };
    ASSERT_CASES(LEARN(), cases);
    assert_reads(CONTINUE, cases[1].record, "<s>S:s<end>\nU:b<end>\nA:c<end>\nU:q<end>\nA:");
    assert_reads(LEARN(.chat = true), cases[2].record, ONE_TURN);
    reading base = {.tokenizer = bare, .purpose = DATA_TO_LEARN};
    assert_reads(base, "{'instruction': 'i', 'context': 'x', 'response': 'a', 'system': 's'}",
                 "<s> s\n\n### Instruction:\ni\n\n### Input:\nx\n\n### Response:\n[a</s>]");
    assert_reads(base, cases[1].record, "!has no chat template");
}

TEST(a_table_neither_loses_an_answer_nor_misreads_a_chat) {
    assert_reads(LEARN(.file = "a.csv"), "prompt,completion\nq,a\n,b\n",
                 "!a.csv:3: the row fills \"completion\"");
    assert_reads(LEARN(.file = "a.csv"), "instruction,output\n,b\n", "!its prompt is blank");
    assert_reads(LEARN(.file = "a.csv"), "id,prompt,completion\n1,,\n2,q,a\n", "<s> q[a</s>]");
    assert_reads((reading){.tokenizer = chatty, .purpose = DATA_TO_CONTINUE, .file = "a.csv"},
                 "prompt,completion\n,b\nq,a\n", "<s> q");

    static const char *const tables[] = {"messages\n[{'role': 'user'}]\n",
                                         "prompt\n[{'role': 'user'}]\n"};
    for (int i = 0; i < COUNT_OF(tables); i++) {
        pli_data *data = pli_data_open(
            testing_write(testing_folder(), "a.csv", tables[i], strlen(tables[i])), NULL);
        assert_int_equal(pli_data_next(data, chatty, &(const pli_record *){0}), PLI_ERROR_FORMAT);
        assert_error_has("is in Python's syntax");
        pli_data_free(data);
    }
}

TEST(records_for_other_training_are_refused) {
    static const record_case cases[] = {
        {"{'prompt': 'q', 'chosen': 'a', 'rejected': 'b'}", "!--columns prompt,chosen"},
        {"{'messages': [" ASK "," ANSWER "], 'rejected': [" ANSWER "]}", "!rejected is a list"},
        {"{'chosen': 'a', 'rejected': 'b'}", "!but has \"chosen\", \"rejected\""},
        {"{'prompt': 'q', 'completion': 'a', 'label': false}", "!label is false"},
        {"{'messages': [" ASK "," ANSWER "], 'images': ['a.png']}", "!images is a list"},
        {"{'messages': [" ASK "," ANSWER "], 'prompt': 'z'}", "!both \"prompt\" and \"messages\""},
    };
    ASSERT_CASES(LEARN(), cases);
    assert_reads(CONTINUE, cases[0].record, "<s> q");
    assert_reads(LEARN(.file = "a.csv"), "prompt,completion,label\nq,a,False\n",
                 "!label is \"False\"");
}

TEST(the_first_rules_give_what_the_first_release_trained_on) {
    pli_data *data = pli_data_open(RECORDS "/version1.jsonl", NULL);
    data_set_rules(data, 1);
    text_buffer found = {0}, wanted = {0};
    for (const pli_record *record;; text_add(&found, "\n")) {
        assert_ok(pli_data_next_with_targets(data, chatty, &record));
        if (!record) break;
        for (size_t i = 0; i < record->count; i++)
            text_printf(&found, "%s%s%d", i ? " " : "", record->targets[i] ? "^" : "",
                        record->ids[i]);
    }
    assert_ok(file_read_within(RECORDS "/version1.txt", 1, &wanted));
    assert_string_equal(text_string(&found), text_string(&wanted));
    text_free(&found);
    text_free(&wanted);
    pli_data_free(data);
}

TEST(training_learns_only_the_marked_ids) {
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){0}));
    tiny_scores scores =
        tiny_score(model, open_records(READ, "{'ids': [1, 2, 3, 4]} {'ids': [5, 6]}"), 1, 0);
    pli_data *data =
        open_records(READ, "{'input_ids': [0, 1, 2, 3, 4, 5, 6, 0], 'seq_lengths': [4, 2], "
                           "'labels': [0, -100, -100, 3, 4, 5, 6, 0], "
                           "'attention_mask': [0, 1, 1, 1, 1, 1, 1, 0]}");
    tiny_run run = tiny_train(model, data, TINY_OPTIONS(0), 0);
    assert_ok(run.status);
    assert_int_equal(run.steps[0].tokens, 3);
    double wanted = -(scores.logprobs[1] + scores.logprobs[2] + scores.logprobs[3]) / 3;
    assert_true(fabs(run.steps[0].loss - wanted) < 1e-5);
    pli_model_free(model);
}

TEST(a_data_set_lists_its_end_tokens) {
    static const struct {
        const char *records;
        int count;
        int32_t ids[2];
    } cases[] = {
        {CHAT(ASK "," ANSWER) CHAT(ASK "," ANSWER), 1, {TINY_EOS}},
        {"{'text': 'a'}" CHAT(ASK "," ANSWER), 2, {25, TINY_EOS}},
        {"{'ids': [1, 2, 31, 29], 'labels': [-100, 2, 31, 29]}", 1, {TINY_EOS}},
        {"{'ids': [1, 2, 31], 'labels': [-100, 2, -100]} {'ids': [1, 31]}", 0, {0}},
        {"{'text': 'abcdefghijkl'}", 0, {0}}, /* Its EOS is cut off. */
    };
    const char *folder = tiny_model_write((tiny_model){.config = "{\"eos_token_id\": 25}"});
    put_text(folder, "chat_template.jinja",
             "{% for m in messages %}{{ m.content }}<eos> {% endfor %}");
    pli_model *model = tiny_model_open(folder);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        dataset set = {0};
        pli_data *data = open_records(READ, cases[i].records);
        assert_ok(dataset_read(&set, model, model->tokenizer, data, (length_limit){8, "", true}));
        assert_int_equal(set.end_token_count, cases[i].count);
        assert_memory_equal(set.end_tokens, cases[i].ids, sizeof cases[i].ids);
        dataset_free(&set);
        pli_data_free(data);
    }
    pli_model_free(model);

    /* A tokenizer alone finds the same EOS. */
    pli_tokenizer *tokenizer = pli_tokenizer_load(folder);
    assert_reads((reading){.tokenizer = tokenizer, .purpose = DATA_TO_LEARN}, "'ab'", "a[bz]");
    pli_tokenizer_free(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_text_has_one_bos_and_one_eos),
        cmocka_unit_test(a_tokenizer_that_adds_the_eos_adds_it_once_and_last),
        cmocka_unit_test(a_completion_is_tokenized_with_its_prompt),
        cmocka_unit_test(masks_choose_the_targets),
        cmocka_unit_test(padding_is_neither_scored_nor_continued),
        cmocka_unit_test(published_layouts_give_the_same_chat),
        cmocka_unit_test(all_of_an_instruction_is_read),
        cmocka_unit_test(a_table_neither_loses_an_answer_nor_misreads_a_chat),
        cmocka_unit_test(records_for_other_training_are_refused),
        cmocka_unit_test(the_first_rules_give_what_the_first_release_trained_on),
        cmocka_unit_test(training_learns_only_the_marked_ids),
        cmocka_unit_test(a_data_set_lists_its_end_tokens),
    };
    chatty = pli_tokenizer_load(RECORDS);
    bare = pli_tokenizer_load(folder_with_template(NULL));
    int failed = chatty && bare ? cmocka_run_group_tests(tests, NULL, NULL) : 1;
    pli_tokenizer_free(chatty);
    pli_tokenizer_free(bare);
    return failed;
}
