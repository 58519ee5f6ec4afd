/* Finding, loading, saving and adapting models. Part of pliant_lm.h. */
#ifndef PLIANT_LM_MODEL_H
#define PLIANT_LM_MODEL_H

#include "pliant_deploy.h"
#include "pliant_explain.h"
#include "pliant_lm_tokenizer.h"
#include "pliant_nn.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Finding a model ------------------------------------------------------------------------- */

typedef struct {
    size_t size;
    const char *revision; /* a branch, tag or commit; default "main" */
    bool skip_weights;    /* fetch only the configuration and the tokenizer */
    /* Called as a file downloads, the last time with done == total. */
    void (*progress)(void *context, const char *file, int64_t done, int64_t total);
    void *progress_context;
} pli_hub_options;

/* The path of a model: `name` itself if it is a folder or a GGUF file, else that hub model in the
 * standard cache, downloaded as needed. ORG/NAME:Q4_K_M gives a GGUF file, and an adapter's name
 * the adapter's folder. Free the path with pli_text_free. */
PLI_API char *pli_hub_resolve(const char *name, const pli_hub_options *options);

/* ---- What becomes of the fields in other tools' files ---------------------------------------- */

typedef enum { PLI_FIELD_HONOURED, PLI_FIELD_REFUSED, PLI_FIELD_NO_EFFECT } pli_field_use;

typedef struct {
    const char *name; /* it may have wildcards, and the first row that matches a key decides */
    pli_field_use use;
    const char *note; /* what it does, or why it has no effect */
    /* The families or ways of decoding that the row is for, separated by spaces. NULL is all. */
    const char *scope;
    /* A refused field may still be null or empty, or have one of these space-separated values, as
     * in "1 none true". NULL stands for "false". */
    const char *harmless;
} pli_file_field;

/* The rows of all tables, from index 0, and NULL after the last. *table, if not NULL, is set to
 * "config", "generation", "tokenizer", "sentence", "adapter", "record" or "message". */
PLI_API const pli_file_field *pli_file_field_at(size_t index, const char **table);

/* ---- Models ---------------------------------------------------------------------------------- */

/* Weights, one compiled program, threads and a KV cache. One call at a time. */
typedef struct pli_model pli_model;

typedef struct {
    const char *name; /* within a model's folder, such as "config.json" */
    const void *bytes;
    size_t length;
} pli_file;

typedef struct {
    size_t size;
    pli_dtype weights; /* f32, bf16 or f16; default: as stored */
    pli_dtype kv; /* the same or i8, for cached keys and values; default: by weights and compute */
    int threads;  /* default: as for a runner */
    const pli_compile_options *compile;
    bool from_scratch; /* read no weights: start them at random, as transformers does */
    uint64_t seed;     /* for from_scratch */

    /* Rounds the matrices to int8 or int4. `weights` is then for the tensors that stay floats. With
     * quantised weights, from here or from the files, `kv` is f16 by default. */
    pli_quantization quantization;

    /* The folder's files in memory, which are needed only while it loads. No file is then opened,
     * and the folder is just a name in messages. Such a model cannot be saved. */
    const pli_file *files;
    int file_count;
    int : 32; /* programs built with a shorter struct may leave this unset */

    /* How activations are rounded: see docs/reference/precision.md. The default rounds them to int8
     * for quantised weights, and to bf16 for bf16 weights if the CPU has a matrix unit. */
    pli_compute compute;
} pli_model_options;

/* Loads a Hugging Face folder, a GGUF file or what pli_convert wrote, such as pli_hub_resolve
 * gives. An adapter in the folder is applied to the model beside it, or else to the one that it
 * names. */
PLI_API pli_model *pli_model_load(const char *folder, const pli_model_options *options);
PLI_API void pli_model_free(pli_model *model);

/* Compiles the program that generates and scores, or an encoder's, which the first such call does
 * otherwise. */
PLI_API pli_status pli_model_prepare(pli_model *model);

/* Writes the weights as they are now, the configuration and the tokenizer's files to a folder, made
 * if need be, that transformers loads. Of a model with an adapter it writes the adapter, for peft.
 * Each file is replaced whole or not at all. A folder with a model's or an adapter's files is
 * refused, unless this pli_model saved them, or they are the adapter that it has loaded.
 * Quantised weights that it writes become f32 first. */
PLI_API pli_status pli_model_save(pli_model *model, const char *folder);

/* The same, but another model or adapter in the folder is replaced, with its shards and tokenizer.
 * Other files stay. The folder that the model came from and the hub's cache are still refused. */
PLI_API pli_status pli_model_save_over(pli_model *model, const char *folder);

/* Loads `source` with these options, and saves it as it is then held, to load with the same bits.
 * Quantised weights stay packed, in files that only Pliant reads. `folder` must be new or empty,
 * and gets the whole model or none. */
PLI_API pli_status pli_convert(const char *source, const char *folder,
                               const pli_model_options *options);

/* Whether writing to `path` would change the model or adapter at `model`, whatever links lead
 * there. `with_base` adds the model that an adapter names. */
PLI_API bool pli_model_has_file(const char *model, const char *path, bool with_base);

/* The folder's tokenizer, which the model owns. NULL if it has none that Pliant can use. */
PLI_API const pli_tokenizer *pli_model_tokenizer(const pli_model *model);

typedef struct {
    size_t size;
    const char *family; /* the configuration's model_type */
    int64_t vocabulary, context, parameters;
    pli_dtype weights, kv;
    int threads;
    int64_t weight_bytes, cache_bytes, scratch_bytes; /* as they are now */
    int64_t adapter_parameters;
    pli_quantization quantization; /* of most of the linear layers */
    const char *isa;               /* as pli_isa gives it, or "cuda" */
    const char *compute;           /* "f32", "bf16" or "int8": the linear layers' activations */
} pli_model_info;

PLI_API pli_status pli_model_get_info(const pli_model *model, pli_model_info *info);

/* ---- Deploying and explaining a model -------------------------------------------------------- */

/* pli_export, of the program that generates and scores. It holds no weights. */
PLI_API pli_status pli_model_export(pli_model *model, const char *path,
                                    const pli_export_options *options);

/* Generates and scores with such an export, so that nothing compiles. One that was made for another
 * configuration or other dtypes is refused. The model takes ownership of the program even then.
 * With PLI_COMPUTE_AUTO it also adopts the arithmetic that the export was made with. NULL passes on
 * the latest error: pli_model_use_program(model, pli_program_load(path)). */
PLI_API pli_status pli_model_use_program(pli_model *model, pli_program *program);

/* That program's graph, for pli_explain. The caller frees it. */
PLI_API pli_graph *pli_model_graph(pli_model *model);

typedef struct {
    size_t size;
    int64_t rows, length; /* records at once, and the tokens of each, new ones included */
    int chunk;            /* as for pli_generate */
} pli_model_sizes;

/* What generating needs at its peak. The states are the weights and the cache's live pages. */
PLI_API pli_status pli_model_memory(pli_model *model, const pli_model_sizes *sizes,
                                    pli_memory_need *need);

/* Sets `rows` or `length`, whichever is 0, to the largest with a total of at most `budget` bytes.
 */
PLI_API pli_status pli_model_fit(pli_model *model, int64_t budget, pli_model_sizes *sizes);

/* ---- LoRA adapters ---------------------------------------------------------------------------
 *
 * A model has at most one. Adding, loading or merging it makes the next generation compile. */

typedef struct {
    size_t size;
    int rank;     /* default 8 */
    double alpha; /* default: the rank */
    /* Suffixes of the names of linear layers, embeddings or the head, as in "q_proj,mlp.up_proj".
     * Default: "all-linear", which is the blocks' linear layers. */
    const char *targets;
    uint64_t seed;
    double dropout; /* in training, on the input of each linear layer's adapter */
    /* Modules of which the adapter trains a whole copy, as in "lm_head,norm". Default: none. */
    const char *modules_to_save;
    /* A tied embedding and head share one copy, or one pair of factors, if either is named. */
    bool ensure_weight_tying;
} pli_adapter_options;

/* A new adapter, which changes no result until it is trained. */
PLI_API pli_status pli_model_add_adapter(pli_model *model, const pli_adapter_options *options);

/* Loads an adapter that peft or pli_model_save wrote. The folder's tokenizer, chat template and
 * generation settings replace the model's, so ask pli_model_tokenizer again. The old one stays
 * valid. */
PLI_API pli_status pli_model_load_adapter(pli_model *model, const char *folder);

/* Makes the weights f32, quantised ones too, adds the adapter to them, and removes it. A tied head
 * is untied if the adapter changes it and the embedding differently. */
PLI_API pli_status pli_model_merge_adapter(pli_model *model);

/* As pli_convert, with an adapter merged in: that of `source`, or `adapter` if it is not NULL. The
 * sums are f32, unless the options name a format to round them to. */
PLI_API pli_status pli_merge(const char *source, const char *adapter, const char *folder,
                             const pli_model_options *options);

#ifdef __cplusplus
}
#endif
#endif
