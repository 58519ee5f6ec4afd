/* The pliant program: picks the command, and turns its outcome into a message and an exit status.
 */
#include "commands.h"
#include "console.h"
#include "options.h"
#include "outputs.h"
#include "profile.h"

#include <pliant_cuda.h>
#include <signal.h>
#include <stdlib.h>

enum { DONE = 0, FAILED = 1, WRONG_USAGE = 2 };

typedef struct {
    const char *name;
    unsigned id;
    pli_status (*run)(const arguments *given);
    const char *inputs, *purpose, *note;
} command;

static const command commands[] = {
    {"generate", GENERATE, command_generate, "MODEL (--prompt TEXT | --ids 1,2,3 | --data FILE)",
     "Continue a prompt",
     "The model's generation_config.json overrides the defaults of length and sampling.\n"
     "--chat with no prompt is a conversation.\n"},
    {"score", SCORE, command_score, "MODEL (--text TEXT | --ids 1,2,3 | --data FILE)",
     "Give the log-probability of each token of a text but the first", ""},
    {"eval", EVAL, command_eval, "MODEL --data FILE",
     "Give the loss and perplexity of the tokens that training would learn",
     "`pliant tokenize --targets` shows which tokens those are.\n"},
    {"embed", EMBED, command_embed, "MODEL (--text TEXT | --ids 1,2,3 | --data FILE)",
     "Give the embedding of each text",
     "The folder's sentence-transformers files decide the pooling, prompts and maximum length.\n"},
    {"rerank", RERANK, command_rerank, "MODEL --query TEXT (--text TEXT | --data FILE)",
     "Give each text's score for a query, in the order of the texts",
     "With no --query, each record is a pair of a query and a text.\n"},
    {"classify", CLASSIFY, command_classify, "MODEL (--text TEXT | --ids 1,2,3 | --data FILE)",
     "Give the label and the logits of each text or pair", ""},
    {"serve", SERVE, command_serve, "MODEL", "Answer OpenAI's API over HTTP, with a chat page",
     "Ctrl-C or SIGTERM lets the open requests finish, and stops.\n"},
    {"tokenize", TOKENIZE, command_tokenize, "MODEL (--text TEXT | --data FILE)",
     "Turn text into token ids, or show the targets of training", ""},
    {"train", TRAIN, command_train, "MODEL --data FILE --out DIR",
     "Fine-tune a model, or train one from scratch",
     "Labels train an encoder to classify, and anchors with positives train any model to embed.\n"
     "Ctrl-C ends the step and saves. --resume then goes on, with the same options.\n"
     "Under mpirun the ranks share each batch, and train one model.\n"},
    {"convert", CONVERT, command_convert, "MODEL --out DIR",
     "Save a model with other weights, such as quantised ones",
     "DIR then loads as MODEL does with these options. Only Pliant reads quantised weights.\n"},
    {"merge", MERGE, command_merge, "(ADAPTER | MODEL --adapter DIR) --out DIR",
     "Save a whole model, with an adapter added to its weights",
     "The weights are f32, which keeps all of the adapter. --weights bf16 halves their size.\n"},
    {"explain", EXPLAIN, command_explain, "(MODEL | GRAPH)",
     "Show the kernels, checks and memory of a model or a graph",
     "With --budget, a model's answer is its longest context, or with --context its largest "
     "batch.\n"},
    {"export", EXPORT, command_export, "(MODEL | GRAPH) --out FILE",
     "Write a program that runs with no compiler",
     "A header goes beside FILE. The export holds no weights.\n"},
    {"run", RUN, command_run, "PROGRAM [NAME=FILE.npy | NAME=NUMBERS | FILE.safetensors]...",
     "Call a graph in text form, or an export, once",
     "The words after PROGRAM give its inputs and states, as in x=x.npy n=3 w=[[1,2],[3,4]].\n"},
    {"cache", CACHE, command_cache, "[list | clear]",
     "List or remove the compiled programs kept on disk",
     "PLIANT_CACHE_DIR moves the cache, and PLIANT_CACHE_SIZE limits it; 0 turns it off.\n"},
    {"fields", FIELDS, command_fields,
     "[config | generation | tokenizer | sentence | adapter | record | message]",
     "Say which fields of other tools' files are honoured, refused or without effect", ""},
    {"demo", DEMO, command_demo, "FILE...",
     "Train a small model on the lines of some text files, and let it write", ""},
};

static const command *const commands_end = commands + sizeof commands / sizeof *commands;

static const char about_models[] = "MODEL is a Hugging Face model folder, a GGUF file, or a hub "
                                   "name such as openai-community/gpt2.\n";

static void print_overview(FILE *out) {
    fputs("Usage: pliant COMMAND MODEL [OPTIONS]\n\n", out);
    for (const command *each = commands; each < commands_end; each++)
        fprintf(out, "  %-10s %s\n", each->name, each->purpose);
    fprintf(out, "\n%sSee `pliant COMMAND --help` for options, and `pliant --version`.\n",
            about_models);
}

static void print_help(const command *chosen) {
    printf("Usage: pliant %s %s [OPTIONS]\n\n%s.\n%s\nOptions, with their defaults:\n",
           chosen->name, chosen->inputs, chosen->purpose,
           strstr(chosen->inputs, "MODEL") ? about_models : "");
    options_print_help(chosen->id, stdout);
    if (*chosen->note) printf("\n%s", chosen->note);
}

/* A missing device is reported before any model is fetched. */
static pli_status choose_device(const arguments *given) {
    if (!given->device) return PLI_OK;
    if (is(given->device, "cuda") && given->program)
        return pli_fail(PLI_ERROR_UNSUPPORTED, "an export runs only on the CPU");
    if (is(given->device, "cuda") && !pli_cuda_name()) return pli_last_status();
    return setenv("PLIANT_DEVICE", given->device, 1) ? pli_fail(PLI_ERROR_MEMORY, "out of memory")
                                                     : PLI_OK;
}

static int finish(pli_status status) {
    if (status == PLI_OK && console_flush() == PLI_OK) return DONE;
    console_say("%s", pli_last_error());
    return FAILED;
}

static int execute(const command *chosen, const arguments *given) {
    bool prints = pli_communicator_rank(given->ranks) == 0;
    if (given->help) {
        if (prints) print_help(chosen);
        return finish(PLI_OK);
    }
    pli_status status = choose_device(given);
    if (status == PLI_OK && prints) status = outputs_check(given, chosen->id);
    if (status == PLI_OK && given->trace && prints) status = profile_begin_trace(given->trace);
    if (given->profile && prints) profile_begin();
    status = pli_communicator_agree(given->ranks, status);
    if (status == PLI_OK) status = chosen->run(given);
    if (pli_communicator_is_broken(given->ranks)) console_mute(false);
    int outcome = finish(profile_end_trace(status));
    if (given->profile && prints && outcome == DONE) profile_end(stderr, (int)given->threads.value);
    return outcome;
}

/* The ranks connect before the arguments are parsed, so that wrong usage is reported only once. */
static int run(const command *chosen, int count, char **words) {
    pli_communicator *ranks = chosen->id == TRAIN ? pli_communicator_world() : NULL;
    if (chosen->id == TRAIN && !ranks) return finish(pli_last_status());
    console_mute(pli_communicator_rank(ranks) != 0);
    arguments given;
    int outcome = WRONG_USAGE;
    bool parsed = arguments_parse(&given, chosen->id, count, words);
    given.ranks = ranks;
    if (pli_communicator_agree(ranks, parsed ? PLI_OK : PLI_ERROR_ARGUMENT) == PLI_OK)
        outcome = execute(chosen, &given);
    else
        console_say("%s (see `pliant %s --help`)", pli_last_error(), chosen->name);
    arguments_free(&given);
    pli_communicator_free(ranks);
    return outcome;
}

static const command *command_named(const char *name) {
    for (const command *each = commands; each < commands_end; each++)
        if (is(name, each->name)) return each;
    return NULL;
}

int main(int argc, char **argv) {
    signal(SIGPIPE, SIG_IGN); /* a closed pipe is a failed write like any other */
    pli_set_log_callback(console_log, NULL);
    if (argc < 2) {
        print_overview(stderr);
        return WRONG_USAGE;
    }
    bool is_help_on = is(argv[1], "help") && argc > 2;
    const char *name = argv[is_help_on ? 2 : 1];
    const command *chosen = command_named(name);
    if (chosen && is_help_on) return run(chosen, 1, (char *[]){"--help"});
    if (chosen) return run(chosen, argc - 2, argv + 2);
    if (is(name, "--version")) {
        puts("pliant " PLI_VERSION);
    } else if (is(name, "--help") || is(name, "-h") || is(name, "help")) {
        print_overview(stdout);
    } else {
        console_say("unknown command \"%s\" (see `pliant --help`)", name);
        return WRONG_USAGE;
    }
    return finish(PLI_OK);
}
